import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer

import framebank
from framebank.cli import app
from framebank.jobs import job_file
from framebank.pipeline.playback.clips import write_clip
from tests.extractors import checkpoints
from tests.videos import SHARED, needs_shared

RECIPES = Path(__file__).parents[2] / "jobs/recipes"


@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_every_command_of_a_recipe_is_a_right_call(recipe):
    job = job_file._read(recipe)
    assert job.then
    for words in (job.extraction(), *job.commands()):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context(recipe.name, words)


@pytest.mark.slow
@needs_shared
@pytest.mark.usefixtures("in_process")
def test_the_trecvid_recipe_runs_on_real_clips_with_small_models(here, monkeypatch, capsys):
    """As it ships, but for its weights and sizes. Its commands run in this process, to save their start-up."""
    checkpoints.rucmm(here / "weights")
    checkpoints.blip_captioner(here / "captioner")
    text = (
        (RECIPES / "trecvid.yaml")
        .read_text()
        .replace("rucmm", "rucmm=weights")
        .replace("blip --out", "blip=captioner --out")
    )
    (here / "job.yaml").write_text(text.replace("--preset published", "--preset published --epochs 2 --set width=16"))
    clips = sorted(SHARED.glob("data/msrvtt/videos/*"))
    for name, own in {"v3c1": clips[:4], "v3c2": clips[4:7]}.items():
        for folder in ("videos", "msb"):
            (here / f"data/{name}/{folder}").mkdir(parents=True)
        for number, clip in enumerate(own):
            shutil.copy(clip, f"data/{name}/videos/{number:05}.mp4")
            shots = "startframe\tstarttime\tendframe\tendtime\n0\t0\t2\t1\n3\t1\t5\t2\n"
            (here / f"data/{name}/msb/{number:05}.tsv").write_text(shots)
    (here / "data/captioned/videos").mkdir(parents=True)
    for name, clip in zip("abcdef", clips[7:], strict=False):
        write_clip(str(clip), 0, 1, here / f"data/captioned/videos/{name}.mp4")
    files = {
        "captioned/msrvtt.json": json.dumps({"sentences": [{"video_id": v, "caption": f"a {v} dog"} for v in "abcd"]}),
        "captioned/tgif.tsv": "https://example.org/e.gif\ta word\n",
        "captioned/vatex.json": json.dumps([{"videoID": "f", "enCap": ["a picture", "running"]}]),
    }
    for year, topic in (("tv22", 701), ("tv23", 731)):
        files[f"{year}.topics.txt"] = f"{topic} a dog running\n"
        files[f"{year}.qrels.txt"] = f"1{topic} 0 shot00001_2 1 1\n1{topic} 0 shot00002_1 1 0\n"
    for name, content in files.items():
        (here / "data" / name).write_text(content)

    monkeypatch.setattr(job_file, "run_command", lambda words, _: app(words, standalone_mode=False) or 0)
    assert framebank.run("job.yaml") == 0
    ranking = [item.get("shotId") for item in ElementTree.parse("work/run.xml").iter("item")]
    assert sorted(ranking) == [f"shot0000{video}_{shot}" for video in range(3) for shot in (1, 2)]
    printed = capsys.readouterr().out
    result = json.loads(printed[printed.index('{\n  "mean_infap') :])
    assert result["topics"] == {"1731": pytest.approx(1 / (ranking.index("shot00001_2") + 1), abs=1e-4)}
    assert len(json.loads((here / "work/laff/head.json").read_text())["features"]) == 7
