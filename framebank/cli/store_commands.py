"""A program that prints the commands that work on a store, one a line. A job file gives its store to those."""

from collections.abc import Iterator
from typing import Any

import typer

from framebank.cli import app


def _store_commands(command: Any, words: tuple[str, ...] = ()) -> Iterator[str]:
    # A command with a default store, as `demo` is, must not put its videos into the job's.
    if any("--store" in parameter.opts and not isinstance(parameter.default, str) for parameter in command.params):
        yield " ".join(words)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _store_commands(subcommand, (*words, name))


if __name__ == "__main__":
    print(*_store_commands(typer.main.get_command(app)), sep="\n")
