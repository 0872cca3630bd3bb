"""The whole way from a real video to its words and their search, on a machine whose every contact shows."""

import json
import os
import shutil
from contextlib import closing

import pytest

import framebank
from tests.jobs.network import Network
from tests.videos import SHARED, ffmpeg, needs_ffmpeg, needs_shared


@needs_shared
@needs_ffmpeg
@pytest.mark.weights
def test_words_of_all_kinds_are_stored_and_found_with_nothing_contacted(command, here, monkeypatch):
    framebank.pull("hf:openai/whisper-tiny")
    os.mkdir("videos")
    shutil.copy(SHARED / "data/speech/video/friday.vtt", "videos/film.en.vtt")
    ffmpeg("-i", SHARED / "data/demo/old_film.mp4", "-vf", "subtitles=videos/film.en.vtt", "videos/film.mp4")
    # Libraries keep quiet by themselves where these are set.
    for name in ("CI", "HF_HUB_OFFLINE", "ORT_DISABLE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    with closing(Network(1)) as network:

        def run(*words):
            return json.loads(command(*words, "--store=store", "--json", prefix=network.on(0, traced=True)).stdout)

        run("extract", "videos", "--text=speech,subtitles,screen", "--speech-model=hf:openai/whisper-tiny")
        [hit] = run("search", "--said", "crown jewels", "--written", '"crown jewels"')
        assert hit["video"] == "film" and 3 < hit["start"] < 6
        kinds = {line["kind"] for line in run("transcript") if "crown jewels" in line["text"].lower()}
        assert kinds == {"speech", "subtitles", "screen"}
        assert network.contacted() == network.sent_to() == set()
