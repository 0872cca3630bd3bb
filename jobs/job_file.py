"""Job files: an extraction and the commands that follow it, in YAML."""

import functools
import hashlib
import json
import logging
import os
import shlex
import subprocess
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath, StrPath, bucket_path, store_path
from framebank.pipeline.store.store import RUNS, Store
from framebank.system.processes import start_python

log = logging.getLogger("framebank")

_MAX_BYTES = 1 << 20
# Splitting a command takes time that grows with the square of its longest word.
_MAX_COMMAND_CHARACTERS = 50_000
_SOME_FAILED = 3


class JobFile(pydantic.BaseModel, extra="forbid"):
    """The content of a job file. The fields from `fps` on are the options of `extract`."""

    store: str
    sources: list[str] = []
    models: list[str] = []
    where: list[str] = []
    then: list[Annotated[str, pydantic.Field(max_length=_MAX_COMMAND_CHARACTERS)]] = []
    fps: str | None = None
    frames: str | None = None
    keyframes: bool = False
    shots: str | None = None
    frame_folders: str | None = None
    images: bool = False
    pixels: str | None = None
    device: str | None = None
    precision: str | None = None
    decoder: str | None = None
    ray: str | None = None
    workers: str | None = None
    ids: str | None = None
    commit_seconds: str | None = None
    stall_seconds: str | None = None

    @pydantic.field_validator("sources", "models", "where", "then", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        """Accept a single text where a list is expected."""
        if isinstance(value, str):
            return [value] if value else []
        return value

    def extraction(self) -> list[str]:
        """Return the arguments of the job's `extract` command."""
        lists, flags = {"sources", "models", "where", "then"}, ("keyframes", "images")
        options = self.model_dump(exclude={*lists, *flags}, exclude_none=True)
        words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        words += [f"--model={model}" for model in self.models] + [f"--where={test}" for test in self.where]
        words += [f"--{flag}" for flag in flags if getattr(self, flag)]
        return ["extract", *words, "--", *self.sources]

    def commands(self) -> list[list[str]]:
        """Return the arguments of each command under `then`, adding the job's store where one is needed."""
        commands = []
        for line in self.then:
            words = shlex.split(line)
            words = words[1:] if words[:1] == ["framebank"] else words
            options_end = [*words, "--"].index("--")
            has_store = any(word.partition("=")[0] == "--store" for word in words[:options_end])
            if not has_store and any(words[: len(name)] == name for name in _store_commands()):
                words.insert(options_end, f"--store={self.store}")
            commands.append(words)
        return commands


@functools.cache
def _store_commands() -> list[list[str]]:
    """Ask the command line which commands work on a store. It lies above jobs, so it is run and not imported."""
    with start_python("framebank.cli.store_commands", stdout=subprocess.PIPE) as process:
        lines = process.communicate()[0].decode().splitlines()
    if process.returncode:
        raise FramebankError(f"the command line cannot be started: exit status {process.returncode}")
    return [line.split() for line in lines]


def run(job: StrPath) -> int:
    """Run a job file, and return its exit status. Paths in it are relative to the file.

    A rerun extracts what is missing. It passes over the commands that an unfinished run completed, unless
    they, the commands before them or the stored rows have changed.
    """
    path = Path(job).absolute()
    job_file = _read(path)
    try:
        commands = job_file.commands()
    except ValueError as error:
        raise FramebankError(f"{path}: a command under 'then' cannot be read: {error}") from error
    status = _framebank(job_file.extraction(), path.parent) if job_file.sources else 0
    if status not in (0, _SOME_FAILED):
        return status

    store = bucket_path(job_file.store) or store_path(path.parent / os.path.expanduser(job_file.store))
    progress_file = store / RUNS / f"job-{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}.done"
    progress = json.loads(progress_file.read_bytes()) if progress_file.exists() else {}
    for number, words in enumerate(commands):
        rows_digest = _rows_digest(store)
        if progress.get("rows") == rows_digest and progress["commands"][: number + 1] == commands[: number + 1]:
            log.info("already done: framebank %s", shlex.join(words))
            continue
        command_status = _framebank(words, path.parent)
        if command_status not in (0, _SOME_FAILED):
            return command_status
        status = status or command_status
        progress = {"rows": _rows_digest(store), "commands": commands[: number + 1]}
        progress_file.publish(json.dumps(progress).encode())
    progress_file.delete()
    return status


def _read(path: Path) -> JobFile:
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
        problems = (
            f"{'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}" for problem in error.errors()[:5]
        )
        raise FramebankError(f"{path}: {'; '.join(problems)}") from error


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
    for feature in Store(store, create=True).features:
        checksum.update(feature.name.encode() + feature.generations.tobytes())
    return checksum.hexdigest()


def _framebank(words: list[str], folder: Path) -> int:
    """Run a framebank command in `folder`, with no shell, and return its exit status.

    An interrupt is passed on, so that the command can commit its work.
    """
    log.info("framebank %s", shlex.join(words))
    try:
        process = start_python("framebank", *words, cwd=folder, process_group=0)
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
