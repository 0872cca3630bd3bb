import json
import os

import av
import pytest
import torch
import transformers as hf

import framebank
from framebank.heads.datasets.captions import read_captions
from tests.extractors import checkpoints
from tests.extractors.test_backbones import squashed
from tests.videos import textured, write_video


@pytest.fixture(autouse=True)
def store(here, in_process):
    for number in range(2):
        # Without loss: x264's losses vary from run to run, and with some pictures two beams nearly tie.
        write_video(f"videos/{number}.mp4", 21, first=50 * number, paint=textured, options={"qp": "0"})
    framebank.extract("videos", "store", model="number")


def middle(path):
    with av.open(path) as container:
        return squashed([list(container.decode(video=0))[10].to_image()])


@pytest.mark.slow
def test_blip_captions_the_middle_frame_and_resumes(here):
    upstream, tokenizer = checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    out = here / "captions.jsonl"
    assert framebank.caption("store", out, model="blip=blip", ids=["0"]) == (1, [])
    out.write_text(out.read_text() + '{"id": "1", "capt')
    assert framebank.caption("store", out, model="blip=blip") == (1, [])
    assert [caption.video for caption in read_captions(out)] == ["0", "1"]
    for video, text in read_captions(out):
        prompt = tokenizer("a picture of ", return_tensors="pt").input_ids
        written = upstream.generate(middle(f"videos/{video}.mp4"), prompt, num_beams=3, min_length=10, max_length=30)
        expected = [token for token in written[0, 4:].tolist() if 4 < token < len(checkpoints.PIECES)]
        assert text.replace(" ", "") == tokenizer.decode(expected).replace(" ", "")


@pytest.mark.slow
def test_blip2_captions_and_a_missing_video_costs_only_itself(here):
    language = {"model_type": "t5", "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    language |= {"vocab_size": len(checkpoints.PIECES), "decoder_start_token_id": 0, "bos_token_id": 1}
    config = hf.Blip2Config(
        vision_config=checkpoints.EVA, qformer_config=checkpoints.BERT, text_config=language, image_token_index=4
    )
    upstream, tokenizer = hf.Blip2ForConditionalGeneration(config), checkpoints.tokenizer(here / "blip2")
    checkpoints.stirred(upstream).save_pretrained(here / "blip2")
    tokenizer.save_pretrained(here / "blip2")
    (here / "videos/1.mp4").unlink()
    written, errors = outcome = framebank.caption("store", "captions.jsonl", model="blip2=blip2")
    content = outcome.as_json()
    assert (content["changed"], content["added"], content["failed"][0]["id"]) == (True, ["0"], "1")
    assert (here / f"store/runs/{content['run']}.seen").exists()
    assert written == 1
    assert "1.mp4" in errors[0]
    with torch.no_grad():
        expected = upstream.generate(middle("videos/0.mp4"), num_beams=5, max_new_tokens=30)[0]
    line = json.loads((here / "captions.jsonl").read_text())
    assert line["caption"] == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_parts_share_one_file_and_caption_nothing_twice(here, monkeypatch):
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    for number in range(2, 6):
        write_video(f"videos/{number}.mp4", 3, first=number)
    framebank.extract("videos", "store")
    monkeypatch.setenv("READ_LOG", "read.log")
    counts = [framebank.caption("store", "all.jsonl", model="blip=blip", part=f"{n}/2")[0] for n in (1, 2)]
    assert sum(counts) == 6 > max(counts)
    assert sorted(caption.video for caption in read_captions(here / "all.jsonl")) == list("012345")
    os.remove("read.log")
    assert framebank.caption("store", "again.jsonl", model="blip=blip") == (6, [])
    assert not os.path.exists("read.log")
    assert framebank.extract("videos", "store").features == ["number@1fps"]


def test_each_shot_is_captioned_and_a_changed_file_is_not(here):
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    (here / "shots.csv").write_text("video,start,end\n0,0,1\n0,1,2\n1,0,2\n")
    framebank.extract("videos", "store", shots="shots.csv")
    write_video("videos/1.mp4", 5)
    written, (error,) = framebank.caption("store", "shots.jsonl", model="blip=blip")
    assert (written, [caption.video for caption in read_captions(here / "shots.jsonl")]) == (2, ["shot0_1", "shot0_2"])
    assert "1.mp4: has changed since it was stored" in error
    assert [feature["videos"] for feature in framebank.info("store")["features"]] == [2, 2]
