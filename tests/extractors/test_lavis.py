"""BLIP, BLIP-2 and Video-LLaMA against LAVIS itself. Opt in with FRAMEBANK_TEST_LAVIS=FOLDER, for its environment."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.extractors.parity import TEXTS, images, loaded, pixels_of

ENVIRONMENT = os.environ.get("FRAMEBANK_TEST_LAVIS")
# Its pins cannot be resolved on today's Python, so its needs are named here. torch is shared with this environment.
WITHOUT_THEIR_NEEDS = ["salesforce-lavis==1.0.2", "timm==0.4.12", "fairscale", "pycocoevalcap"]
NEEDS = ["transformers==4.26.1", "omegaconf", "iopath", "einops", "webdataset", "opencv-python-headless", "spacy"]
NEEDS += ["pycocotools", "scikit-image", "pandas", "matplotlib"]


def lavis_python():
    folder = Path(ENVIRONMENT).absolute()
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *NEEDS], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", *WITHOUT_THEIR_NEEDS], check=True)
        (next(folder.glob("lib/*/site-packages")) / "torch.pth").write_text(site.getsitepackages()[0])
        (folder / "ready").touch()
    return python


@pytest.mark.skipif(not ENVIRONMENT, reason="set FRAMEBANK_TEST_LAVIS to a folder for LAVIS's environment")
@pytest.mark.timeout(1800)
@torch.no_grad()
def test_features_and_matching_scores_are_lavis_own(here):
    from huggingface_hub import hf_hub_download

    pictures = images()[:8]
    for folder in ("bert-base-uncased", "pictures"):
        (here / folder).mkdir()
    for name in ("vocab.txt", "config.json"):
        shutil.copy(hf_hub_download("google-bert/bert-base-uncased", name), "bert-base-uncased")
    for number, picture in enumerate(pictures):
        picture.save(f"pictures/{number}.png")
    (here / "texts.json").write_text(json.dumps(TEXTS))
    oracle = Path(__file__).with_name("lavis_oracle.py")
    subprocess.run([lavis_python(), "-I", oracle], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    blip, blip2, video_llama = torch.load("expected.pt")
    blip["image"] = blip["image"][:, :1]
    for name, expected in {"blip": blip, "blip2-queries": blip2}.items():
        model = loaded(f"{name}={here}")
        pixels = pixels_of(model, pictures)
        image = F.cosine_similarity(model.encode(pixels).view_as(expected["image"]), expected["image"], dim=-1).min()
        text = F.cosine_similarity(model.encode_text(TEXTS), expected["text"]).min()
        match = (torch.stack([model.match(pixels, text) for text in TEXTS]) - expected["match"]).abs().max()
        print(f"{name}: lowest cosine {image:.6f} for images, {text:.6f} for texts; matching within {match:.1e}")
        assert min(image, text) >= 0.9999
        assert match < 1e-3
    model = loaded(f"video-llama={here}")
    cosine = F.cosine_similarity(model.encode(pixels_of(model, pictures)[None]), video_llama).min()
    print(f"video-llama: cosine {cosine:.6f}")
    assert cosine >= 0.9999
