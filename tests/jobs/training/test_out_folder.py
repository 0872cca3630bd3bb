"""A head is replaced without loss. tests/framebank/test_output_rule.py has the rule for all outputs."""

import itertools
import os

import pytest
import torch

from framebank.heads import folder as head_folder
from framebank.heads.training.curves import draw_curves
from framebank.jobs.training.out_folder import claim


def write_head(folder, value):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, value)
    card = head_folder.Card(kind="laff", settings={"value": value}, features=[], texts=[], training="old")
    head_folder.write_head(folder, card, model)


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_head_outlives_interrupted_replacements(here, monkeypatch, writes):
    def write_or_stop(path, data):
        if next(count) == writes:
            raise KeyboardInterrupt
        path.write_bytes(data)

    write_head(here, 1)
    monkeypatch.setattr(head_folder, "write_atomically", write_or_stop)
    for value in (2, 3):
        count = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            write_head(here, value)
        head_folder.load_weights(here, head_folder.read_card(here), model := torch.nn.Linear(1, 1))
        assert model.weight.item() == 1
    count = itertools.count(10)
    write_head(here, 4)
    assert sorted(os.listdir(here)) == ["head.json", "head.safetensors"]


def test_a_new_training_keeps_the_users_files_in_its_folders(here):
    write_head(here, 1)
    kept = [here / "training/split.csv", here / "tensorboard/events.out.tfevents.1.baseline"]
    for file in (*kept, here / "training/state.pt"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("content")
    claim(here, "new", overwrite=True)
    for _ in range(2):
        draw_curves(here, [{"epoch": 0, "loss": 1.0}])
    assert all(file.exists() for file in kept)
    assert not (here / "training/state.pt").exists()
    assert len(os.listdir("tensorboard")) == 2
