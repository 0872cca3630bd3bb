"""Naming an option in a message as the user would type it: `--min-score 0.5` in a shell, `min_score=0.5` in Python.

Code below the command line knows an option only by its keyword. Each interface brings its `Spelling`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Spelling:
    """How one interface writes options. The defaults are Python's."""

    alone: str = "`{name}`"
    with_value: str = "{name}={value!r}"
    """It may also use `{alone}`."""
    word_separator: str = "_"
    irregular: dict[str, str] = field(default_factory=dict)
    """By keyword, the options that `alone` does not give."""

    def spell(self, keyword: str, value: object = None) -> str:
        """Spell an option, with its value if one is given."""
        name = keyword.replace("_", self.word_separator)
        alone = self.irregular.get(keyword) or self.alone.format(name=name)
        return alone if value is None else self.with_value.format(name=name, alone=alone, value=value)


FLAGS = Spelling("--{name}", "{alone} {value}", "-", {"settings": "--set"})
"""The command line's spelling."""

_of_process = Spelling()
_of_context = ContextVar[Spelling]("spelling")


def option(keyword: str, value: object = None) -> str:
    """Spell an option for the interface that was called. Call this when the message is made, and not at import."""
    return current_spelling().spell(keyword, value)


def current_spelling() -> Spelling:
    return _of_context.get(_of_process)


def set_spelling(spelling: Spelling) -> None:
    """Use a spelling in all threads, as the command line does, and a worker does with its driver's spelling."""
    global _of_process
    _of_process = spelling


@contextmanager
def spelled(spelling: Spelling) -> Iterator[None]:
    """Use a spelling in this thread or task only, as the server does for a request."""
    token = _of_context.set(spelling)
    try:
        yield
    finally:
        _of_context.reset(token)
