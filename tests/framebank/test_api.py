"""What holds for every public function: its keywords, its checks and its types."""

import inspect
import pickle
import subprocess
import sys
import typing
from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import typer

import framebank
from framebank import UsageError, results
from framebank.arguments import checked
from framebank.cli import app
from framebank.jobs.job_file import JobFile
from framebank.options.definition import Option, takes
from framebank.options.extracting import ExtractOptions
from tests.heads.world import captioned
from tests.stores import fill

FUNCTIONS = [name for name in dir(framebank) if inspect.isfunction(getattr(framebank, name))]
FUNCTION_OF_COMMAND = {
    "index": "build_index",
    "import": "import_features",
    "list": "list_videos",
    "metadata": "set_metadata",
    "eval retrieval": "evaluate_retrieval",
    "eval moments": "evaluate_moments",
    "eval trec": "evaluate_trec",
    "models pull": "pull",
}
# docs/python.md lists the options that are no keywords.
ONLY_OPTIONS = {
    "search": {"format", "out", "tag", "html", "topics"},
    "locate": {"format", "out"},
    "train": {"set"},
}
ONLY_KEYWORDS = {"export": {"as_run"}, "extract": {"steps"}, "search": {"kind", "scorers"}, "train": {"settings"}}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        if name not in ("eval", "demo"):
            yield prefix + name, command


COMMANDS = dict(commands(typer.main.get_command(app)))


@pytest.mark.parametrize("name", COMMANDS)
def test_keywords_are_the_commands_options(name):
    parameters = inspect.signature(getattr(framebank, FUNCTION_OF_COMMAND.get(name, name))).parameters
    options = {
        option.opts[0][2:].replace("-", "_"): option for option in COMMANDS[name].params if option.opts[0][0] == "-"
    }
    assert options.keys() - parameters.keys() - {"json"} == ONLY_OPTIONS.get(name, set())
    keywords = {keyword for keyword, parameter in parameters.items() if parameter.kind == parameter.KEYWORD_ONLY}
    assert keywords - options.keys() - {"progress"} == ONLY_KEYWORDS.get(name, set())
    for keyword in keywords & options.keys():
        if not options[keyword].required and options[keyword].default is not None:
            assert parameters[keyword].default == options[keyword].default, keyword


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_wrong_argument_is_named_before_any_work(name, here):
    function = getattr(framebank, name)
    parameters = inspect.signature(function).parameters
    with pytest.raises(UsageError, match=f"{name}: there is no keyword nope="):
        function(nope=1)
    required = {keyword: "x" for keyword, parameter in parameters.items() if parameter.default is parameter.empty}
    required |= {keyword: empty for keyword, empty in (("hits", []), ("results", {})) if keyword in required}
    for keyword in parameters:
        with pytest.raises(UsageError, match=f"{name}: {keyword} must be"):
            function(**required | {keyword: object()})
    if required:
        with pytest.raises(UsageError, match=f"missing a required argument: '{next(iter(required))}'"):
            function()
    assert not list(here.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: framebank.search("x", "s", models=["a"]), r"did you mean model=\?"),
        (lambda: framebank.search("x", "s", top="3"), "top must be a whole number, not '3'"),
        (lambda: framebank.search("x", "s", top=True), "top must be a whole number"),
        (lambda: framebank.search("x", "s", ids=["a", 7]), r"ids must be .* a list \(each a string\)"),
        (lambda: framebank.search("x", "s", 3), r"too many positional arguments.*\(text, store\)"),
        (lambda: framebank.search("x"), "missing a required argument: 'store'"),
        (lambda: framebank.search(store="s"), "give one of"),
        (lambda: framebank.fuse("f.json", weights="1,2"), "weights must be a list"),
    ],
)
def test_messages(here, call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_numpys_values_and_any_iterable_serve(here):
    fill("store", "colour", {"a": [[1, 0, 0]], "b": [[0, 1, 0]]})
    for ids in (np.array(["b"]), iter(["b"]), {"b": 1}, ("b",)):
        hits = framebank.search("red", Path("store"), top=np.int64(2), exact=np.True_, ids=ids)
        assert [hit.video for hit in hits] == ["b"]


def test_completion_offers_the_api_and_nothing_else(here):
    assert set(dir(framebank)) == {*framebank.__all__, "open", "__version__"}
    fill("store", "colour", {"a": [[1, 0, 0]]})
    assert framebank.open("store")._ipython_key_completions_() == ["colour@1fps"]
    assert framebank.open("store").feature()._ipython_key_completions_() == ["a"]


def test_a_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(framebank.search)) is framebank.search


def test_the_import_loads_nothing_and_a_wrong_search_no_torch():
    code = """
import contextlib, sys, framebank
dir(framebank)
assert [name for name in sys.modules if name.startswith(("framebank.", "numpy"))] == []
for function in (framebank.search, framebank.embed, framebank.export, framebank.extract):
    with contextlib.suppress(framebank.UsageError):
        function("x", "store", model=3)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_result_is_untyped(name):
    assert "Any" not in str(typing.get_type_hints(getattr(framebank, name))["return"])


def assert_declared(value, declared):
    """A TypedDict is not checked when the program runs, so compare its keys with a real result."""
    assert declared.__required_keys__ <= value.keys() <= declared.__annotations__.keys()


@pytest.mark.slow
def test_results_have_the_declared_keys(here):
    captioned("store", here / "captions.csv", count=20)
    info = framebank.info("store")
    assert_declared(info, results.StoreInfo)
    assert_declared(info["features"][0], results.FeatureInfo)
    assert_declared(framebank.models()[0], results.ModelInfo)
    assert_declared(framebank.build_index("store", model="plain"), results.IndexReport)
    assert_declared(framebank.evaluate_retrieval("store", "captions.csv"), results.RetrievalMeasures)
    assert_declared(framebank.fuse("f.json", store="store", model=["words", "plain"]), results.FusionReport)
    Path("moments.csv").write_text(f"video,start,end,sentence\n{next(iter(framebank.open('store')['words']))},0,1,x\n")
    assert_declared(framebank.evaluate_moments("store", "moments.csv"), results.MomentMeasures)
    report = framebank.train("laff", "store", "captions.csv", "head", epochs=2, seed=3)
    assert_declared(report, results.TrainingReport)
    assert report["epochs"] == 2


def sample_of(option):
    """Return words that give an option a value which is not its default, and that value."""
    if option.param_type_name == "option" and option.is_flag:
        return [option.opts[0]], True
    text = {"device": "cpu", "precision": "int8"}.get(option.name, "7")
    text = option.metavar.split("|")[-1] if "|" in option.metavar else text
    return [option.opts[0], text] if option.param_type_name == "option" else [text], text


class Called(Exception):
    """Raised by a stand-in for a public function, with the keywords that it got."""


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"run", "models", "models pull"}))
def test_a_command_hands_each_option_to_its_function(name, here, monkeypatch):
    function = FUNCTION_OF_COMMAND.get(name, name)
    signature = inspect.signature(getattr(framebank, function))

    def stand_in(**keywords):
        raise Called(signature.bind(**keywords).arguments)

    monkeypatch.setattr(framebank, function, stand_in)
    fill("7", "7", {"a": [[1, 0, 0]]})
    # A search takes one query, a setting needs a name, no score is as high as the sample, and outputs must differ.
    left_out = {"image", "like", "settings", "min_score", "plot", "clip"}
    options = [option for option in COMMANDS[name].params if option.name in signature.parameters.keys() - left_out]
    samples = {option.name: sample_of(option) for option in options}
    with pytest.raises(Called) as called:
        app([*name.split(), *(word for words, _ in samples.values() for word in words)], standalone_mode=False)
    for keyword, (_, sample) in samples.items():
        given = called.value.args[0][keyword]
        (value,) = given if isinstance(given, list) else [given]
        assert str(value).removesuffix(".0") == str(sample), keyword


def test_a_job_file_has_a_key_for_each_option_of_extract():
    extract, for_one_run = COMMANDS["extract"], {"part", "limit", "dry_run", "redo", "restore", "json"}
    samples = {option.name: sample_of(option) for option in extract.params if option.name not in for_one_run}
    keys = {"models" if name == "model" else name: value for name, (_, value) in samples.items()}
    assert JobFile.model_fields.keys() == {*keys, "then"}
    typed = [word for words, _ in samples.values() for word in words]
    from_file = JobFile.model_validate(keys).extraction()[1:]
    assert extract.make_context("extract", from_file).params == extract.make_context("extract", typed).params
    assert JobFile(store="s", sources="v").extraction() == ["extract", "--store=s", "--", "v"]


def test_a_new_option_needs_only_its_definition():
    class Louder(ExtractOptions):
        _: KW_ONLY
        volume: Annotated[int, Option("How loud.", "N")] = 3
        listeners: Sequence[str] = ()

    @takes(Louder, Step=object)
    def shout(options: Louder) -> tuple[int, float | None]:
        return options.volume, options.fps

    assert shout("videos", "store", volume=5, fps=2) == (5, 2)
    assert inspect.signature(shout).parameters["volume"].default == 3
    assert Louder.on_command_line().keys() - ExtractOptions.on_command_line().keys() == {"volume"}
    with pytest.raises(UsageError, match=r"did you mean listeners=\?"):
        checked(shout)("videos", "store", listener=["a"])
