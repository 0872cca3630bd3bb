"""Job files: an extraction and the commands that follow it, in YAML."""

import hashlib
import json
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Annotated, Any

import pydantic
import yaml

from framebank.arguments import StrPath, advice_for, listed
from framebank.errors import SOME_FAILED, FramebankError
from framebank.options.commands import options_of
from framebank.options.extracting import ExtractOptions
from framebank.pipeline.store.backends.paths import StorePath, bucket_path, store_path
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.store import RUNS, Store
from framebank.spelling import FLAGS
from framebank.system.processes import start_python

log = logging.getLogger("framebank")

_MAX_BYTES = 1 << 20
# Splitting a command takes time that grows with the square of its longest word.
_MAX_COMMAND_CHARACTERS = 50_000
_STORE_FLAG = FLAGS.spell("store")
_JSON_FLAG = FLAGS.spell("json")
# These commands change something, and their JSON says what.
_WITH_OUTCOME = {"extract", "shots", "caption", "metadata", "remove", "relocate", "copy", "compact", "export", "import"}
# A job file is run again to resume it, so it has no key for an option that is meant for one run.
_FOR_ONE_RUN = ("part", "limit", "dry_run", "redo", "restore")
_OPTION_OF_KEY = {
    "models" if name == "model" else name: name
    for name in ExtractOptions.on_command_line()
    if name not in ("store", "sources", *_FOR_ONE_RUN)
}


def _as_list(value: Any) -> Any:
    """Accept a single text where a list is expected."""
    if isinstance(value, str):
        return [value] if value else []
    return value


_ONE_IS_A_LIST = pydantic.BeforeValidator(_as_list)
_Texts = Annotated[list[str], _ONE_IS_A_LIST]


class _Commands(pydantic.BaseModel, extra="forbid"):
    """A job file's commands. `JobFile` adds a key for each option of `extract`."""

    store: str
    sources: _Texts = []
    then: Annotated[list[Annotated[str, pydantic.Field(max_length=_MAX_COMMAND_CHARACTERS)]], _ONE_IS_A_LIST] = []

    def has_extraction(self) -> bool:
        """Tell whether there are sources, or else no such key and steps to bring all that is stored up to date."""
        has_steps = getattr(self, "models", None) or getattr(self, "text", None)
        return bool(self.sources or ("sources" not in self.model_fields_set and has_steps))

    def extraction(self) -> list[str]:
        """Return the arguments of the job's `extract` command."""
        words = [f"{_STORE_FLAG}={self.store}"]
        for key, name in _OPTION_OF_KEY.items():
            value, flag = getattr(self, key), FLAGS.spell(name)
            if isinstance(value, bool):
                words += [flag] * value
            else:
                words += [f"{flag}={text}" for text in listed(value)]
        return ["extract", *words, "--", *self.sources]

    def commands(self) -> list[list[str]]:
        """Return the arguments of each command under `then`, adding the job's store where one is needed."""
        commands = []
        for line in self.then:
            words = shlex.split(line)
            words = words[1:] if words[:1] == ["framebank"] else words
            options_end = [*words, "--"].index("--")
            has_store = any(word.partition("=")[0] == _STORE_FLAG for word in words[:options_end])
            definition = options_of(" ".join(words[:2])) or options_of("".join(words[:1]))
            if not has_store and definition and "store" in definition.on_command_line():
                words.insert(options_end, f"{_STORE_FLAG}={self.store}")
            commands.append(words)
        return commands


def _field_of(name: str) -> Any:
    """Return the type and default of an option's key. A value stays text, which the command then parses and checks."""
    command_type = ExtractOptions.on_command_line()[name].command_type
    return {bool: (bool, False), list[str]: (_Texts, [])}.get(command_type, (str | None, None))


JobFile = pydantic.create_model(
    "JobFile", __base__=_Commands, **{key: _field_of(name) for key, name in _OPTION_OF_KEY.items()}
)
"""The content of a job file."""


def run(job: StrPath) -> int:
    """Run a job file, and return its exit status. Paths in it are relative to the file.

    A rerun extracts what is missing. It passes over the commands that an unfinished run completed, unless
    they, the commands before them or the stored rows have changed.
    """
    path = Path(job).absolute()
    return _run(path, _read(path), run_command)


def run_for_json(job: StrPath) -> dict[str, Any]:
    """Run a job file, and return its outcome for printing as JSON. What its commands print goes to standard error."""
    path, commands = Path(job).absolute(), list[dict[str, Any]]()
    job_file = _read(path)

    def run_and_keep(words: list[str], folder: Path) -> int:
        has_outcome = not _WITH_OUTCOME.isdisjoint(words[:1])
        with tempfile.TemporaryFile() as output:
            status = run_command([words[0], _JSON_FLAG, *words[1:]] if has_outcome else words, folder, output)
            output.seek(0)
            text = output.read().decode(errors="replace")
        outcome = json.loads(text) if has_outcome and text.startswith("{") else None
        sys.stderr.write("" if outcome else text)
        commands.append({"command": shlex.join(words), "status": status, "outcome": outcome})
        return status

    status, run_name = _run(path, job_file, run_and_keep), None
    outcomes = [command["outcome"] for command in commands if command["outcome"]]
    # A run of the job's own, since that of its last command may be another store's.
    if (
        any(outcome["run"] for outcome in outcomes)
        and (store := Store(_store_of(path, job_file), create=True)).all_labels
    ):
        end_run(store, run_name := new_run_name())
    return {
        "run": run_name,
        "changed": any(outcome["changed"] for outcome in outcomes),
        "failed": [failure for outcome in outcomes for failure in outcome["failed"]],
        "status": status,
        "commands": commands,
    }


def _store_of(path: Path, job_file: _Commands) -> StorePath:
    return bucket_path(job_file.store) or store_path(path.parent / os.path.expanduser(job_file.store))


def _run(path: Path, job_file: _Commands, run_one: Callable[[list[str], Path], int]) -> int:
    try:
        commands = job_file.commands()
    except ValueError as error:
        raise FramebankError(f"{path}: a command under 'then' cannot be read: {error}") from error
    status = run_one(job_file.extraction(), path.parent) if job_file.has_extraction() else 0
    if status not in (0, SOME_FAILED):
        return status

    store = _store_of(path, job_file)
    progress_file = store / RUNS / f"job-{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}.done"
    progress = json.loads(progress_file.read_bytes()) if progress_file.exists() else {}
    for number, words in enumerate(commands):
        rows_digest = _rows_digest(store)
        if progress.get("rows") == rows_digest and progress["commands"][: number + 1] == commands[: number + 1]:
            log.info("already done: framebank %s", shlex.join(words))
            continue
        command_status = run_one(words, path.parent)
        if command_status not in (0, SOME_FAILED):
            return command_status
        status = status or command_status
        progress = {"rows": _rows_digest(store), "commands": commands[: number + 1]}
        progress_file.publish(json.dumps(progress).encode())
    progress_file.delete()
    return status


def _read(path: Path) -> _Commands:
    """Read and validate a job file, naming the file and the cause in any error."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise FramebankError(f"{path}: is larger than 1 MiB; list the videos in a manifest")
        # Every scalar stays text: YAML would make 00607 a number and `no` a boolean.
        values = yaml.load(path.read_bytes(), yaml.BaseLoader)
        if _expands_past(values, _MAX_BYTES):
            raise FramebankError(f"{path}: is larger than 1 MiB with its YAML aliases written out")
        return JobFile.model_validate(values)
    except OSError as error:
        raise FramebankError(f"{path}: cannot be read: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise FramebankError(f"{path}: is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    except pydantic.ValidationError as error:
        raise FramebankError(f"{path}: {'; '.join(map(_in_words, error.errors()[:5]))}") from error


def _in_words(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"{key}: there is no such key; {advice_for(key, list(JobFile.model_fields))}"
    return f"{key or 'the file'}: {problem['msg']}"


def _expands_past(values: Any, characters_left: int) -> bool:
    """Tell whether YAML values pass a number of characters when each use of an alias is counted in full."""
    waiting = [values or ""]
    while waiting and characters_left >= 0:
        value = waiting.pop()
        characters_left -= len(value)
        if not isinstance(value, str):
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
    return characters_left < 0


def _rows_digest(store: StorePath) -> str:
    """Return a digest that changes whenever the store's rows do."""
    checksum = hashlib.sha256()
    for feature in Store(store, create=True).content_features:
        checksum.update(feature.name.encode() + feature.generations.tobytes())
    return checksum.hexdigest()


def run_command(words: list[str], folder: Path, output: IO[bytes] | None = None) -> int:
    """Run a framebank command in `folder`, with no shell, and return its exit status.

    An interrupt is passed on, so that the command can commit its work.
    """
    log.info("framebank %s", shlex.join(words))
    try:
        process = start_python("framebank", *words, cwd=folder, process_group=0, stdout=output)
    except (OSError, ValueError) as error:  # too long for the system, or with a NUL character
        raise FramebankError(f"framebank {shlex.join(words)[:100]}: cannot be started: {error}") from error
    with process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise
    # Popen gives -N for a death by signal N, which shells report as 128 + N.
    return status if status >= 0 else 128 - status
