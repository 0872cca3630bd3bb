import json
import shlex

import pytest
import typer

import framebank
from framebank.cli import app
from framebank.errors import FramebankError
from framebank.jobs.job_file import JobFile
from tests.videos import write_colours

JOB = """
store: store
sources: videos
models: [colour]
frames: 2
then:
  - export --format npz --out 'first out'
  - framebank eval retrieval --annotations captions.csv --json
"""


@pytest.mark.slow
def test_a_job_file_runs_from_its_own_folder_and_resumes(tmp_path, command):
    for name in ("red", "blue"):
        write_colours(tmp_path / f"job/videos/{name}.mp4", name)
    (tmp_path / "job/job.yaml").write_text(JOB)
    assert "captions.csv: cannot be read" in command("run", "job/job.yaml", status=1).stderr
    assert (tmp_path / "job/first out/red.npz").exists()
    (tmp_path / "job/captions.csv").write_text("video,caption\nred,red\nblue,blue\n")
    done = command("run", "job/job.yaml")
    assert "2 already stored" in done.stderr
    assert "already done: framebank export" in done.stderr
    assert json.loads(done.stdout)["R@1"] == 100


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("store: s\nmodel: clip", "model: there is no such key; did you mean models"),
        ("sources: [a]", "store: Field required"),
        ("store: [", "is not valid YAML"),
        ('store: s\nthen: ["search \'a"]', "No closing quotation"),
        ("[" * 5000, "is not valid YAML"),
        (f"store: &a {'x' * 40_000}\nthen: [{'*a,' * 30_000}]", "with its YAML aliases written out"),
        ("a0: &a0 [[], []]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases"),
        (f"store: s\nthen: {'x' * 900_000}", "then.0: String should have at most"),
    ],
    ids=range(8),
)
def test_a_bad_job_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(FramebankError, match=f"job.yaml: .*{cause}"):
        framebank.run(tmp_path / "job.yaml")


def test_a_job_file_may_use_aliases(tmp_path):
    (tmp_path / "job.yaml").write_text("store: s\nsources: &none []\nthen: *none")
    assert framebank.run(tmp_path / "job.yaml") == 0


def test_the_store_goes_to_just_the_commands_that_have_the_option():
    def leaves(command, words):
        for name, inner in getattr(command, "commands", {}).items():
            yield from leaves(inner, [*words, name])
        if not hasattr(command, "commands"):
            yield words, any("--store" in parameter.opts for parameter in command.params)

    known = [leaf for leaf in leaves(typer.main.get_command(app), []) if leaf[0] != ["demo"]]
    assert (["doctor"], False) in known and (["eval", "retrieval"], True) in known
    job = JobFile(store="s", then=[" ".join(words) for words, _ in known])
    assert job.commands() == [[*words, *["--store=s"] * has_option] for words, has_option in known]


@pytest.mark.parametrize(
    ("line", "run"),
    [
        ("search -- '-5 degrees'", "search --store=s -- '-5 degrees'"),
        ("search -- --store", "search --store=s -- --store"),
        ("info --store other", "info --store other"),
        ("demo", "demo"),
        ("framebank --version", "--version"),
    ],
)
def test_the_store_is_added_where_it_is_read_as_an_option(line, run):
    assert JobFile(store="s", then=[line]).commands() == [shlex.split(run)]
