"""Each loader on a full-size checkpoint that has shapes and no memory."""

import pytest
import torch

from framebank.extractors import registry
from framebank.extractors.base import Checkpoint
from tests.extractors import checkpoints
from tests.extractors.full_size import STATES

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


# To the digits that are published. Video-LLaMA's count leaves out its language model, and is the sum of its modules.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published", "within", "unused", "dim"),
    [
        ("clip-vit-l14-336", 427.94e6, 0.01e6, (), 768),
        ("blip", 223e6, 0.5e6, (), 256),
        ("blip2", 1.2e9, 0.05e9, (), 256),
        ("blip2-queries", 1.2e9, 0.05e9, (), 32 * 256),
        ("beit", 304.43e6, 0.01e6, ("head.",), 1024),
        ("wsl", 828_411_176, 0, ("fc.",), 2048),
        ("ircsn", 28_883_968, 0, (), 2048),
        ("video-llama", 1.11e9, 0.005e9, (), 768),
    ],
)
def test_parameters_and_output_size(tmp_path, name, published, within, unused, dim):
    with torch.device("meta"):
        tensors = STATES[name.removesuffix("-queries")]()
    counts = {key: tensor.numel() for key, tensor in tensors.items() if not key.endswith(_STATISTICS)}
    assert sum(counts.values()) == pytest.approx(published, abs=within)
    card = registry.registered()[name]
    assert card.size == round(sum(count for key, count in counts.items() if not key.startswith(unused)) / 1e6)

    checkpoints.tokenizer(tmp_path)
    # Every tensor is a view of one zero.
    zeros = {key: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for key, tensor in tensors.items()}
    torch.save(zeros, path := tmp_path / "shapes.pth")
    files = {"vocab.txt": tmp_path / "vocab.txt", "blip2_pretrained_flant5xxl.pth": path}
    with torch.no_grad():
        model = registry.load(Checkpoint(card, (path,), files, ""), torch.device("meta"), "fp32")
        frames = (model.segment.frames,) if model.segment else ()
        rows = model.encode(torch.zeros(2, *frames, 3, *model.preprocess.size, dtype=torch.uint8, device="meta"))
    assert rows.shape == (2, dim) == (2, model.dim) == (2, card.dim)
