"""The types of public functions' arguments, and refusing a call that does not fit them before the function runs."""

import difflib
import functools
import inspect
import numbers
import os
import reprlib
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from framebank.errors import UsageError
from framebank.spelling import option

StrPath = str | os.PathLike[str]
Names = StrPath | Sequence[StrPath] | None
"""One name or path, several of them, or None."""
Ids = StrPath | Iterable[str] | Iterable[os.PathLike[str]]
"""Ids, or files of them. A path is a file and a string in a list is an id, while a string alone can be either."""
Where = str | Iterable[str] | None
"""One test of metadata, several of them, or None."""

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# NumPy's numbers pass for Python's.
_NUMBERS = {int: numbers.Integral, float: numbers.Real}
_UNIONS = (Union, types.UnionType)
_LISTS = (Iterable, Sequence, list)
_IN_WORDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    os.PathLike: "a path",
    Mapping: "a mapping",
}

TEXT_KINDS = ("speech", "subtitles", "screen")
"""The steps whose records are a video's words."""


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function raise `UsageError` for an argument that is unknown, missing or of a wrong type."""
    signature = inspect.signature(function)
    # Without the return type, whose module may import torch.
    annotations = {name: annotation for name, annotation in function.__annotations__.items() if name != "return"}
    hints = get_type_hints(types.SimpleNamespace(__annotations__=annotations), function.__globals__)

    @functools.wraps(function)
    def checked_function(*values: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if problem := _problem(signature, hints, values, keywords):
            raise UsageError(f"{function.__name__}: {problem}")
        return function(*values, **keywords)

    return checked_function


def listed(names: Names) -> list[str]:
    """Return the names as a list of strings."""
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    return [os.fspath(name) for name in names or ()]


def check_choice(keyword: str, value: str | None, choices: Sequence[str]) -> None:
    """Refuse an option's value unless it is one of the choices, or left out."""
    if value is not None and value not in choices:
        raise UsageError(f"unknown {option(keyword)} {value!r}; choose {', '.join(choices)}")


def advice_for(unknown: str, names: Sequence[str], suffix: str = "") -> str:
    """Suggest the name that was probably meant, or else list them all."""
    close = difflib.get_close_matches(unknown, names, n=1, cutoff=0.7)
    return f"did you mean {close[0]}{suffix}?" if close else f"it takes {', '.join(names) or 'none'}"


def _problem(
    signature: inspect.Signature, hints: Mapping[str, Any], values: Sequence[object], keywords: Mapping[str, object]
) -> str | None:
    """Say what is wrong with a call, or return None."""
    names = [name for name in signature.parameters if name != "self"]
    for keyword in keywords:
        if keyword not in names:
            return f"there is no keyword {keyword}=; {advice_for(keyword, names, '=')}"
    try:
        arguments = signature.bind(*values, **keywords).arguments
    except TypeError as error:
        positional = [name for name in names if signature.parameters[name].kind != inspect.Parameter.KEYWORD_ONLY]
        return f"{error}; the arguments that need no keyword are ({', '.join(positional)})"
    for name, value in arguments.items():
        if not _fits(value, hints.get(name, Any)):
            return f"{name} must be {_in_words(hints[name])}, not {reprlib.repr(value)}"
    return None


def _fits(value: object, annotation: Any) -> bool:
    """Tell whether a value can serve as the annotated type. Any iterable serves as a list."""
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in _UNIONS:
        # Testing for a protocol takes longer than a search for a word.
        return type(value) in inner or any(_fits(value, alternative) for alternative in inner)
    if kind in _LISTS:
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            return False
        # Looking into an iterator would use it up. Of a million ids, one of each type is enough.
        items = {type(item): item for item in value}.values() if isinstance(value, Collection) else ()
        return all(_fits(item, inner[0]) for item in items)
    if kind is Mapping:
        return isinstance(value, Mapping) and _fits(value.values(), Iterable[inner[1]])  # type: ignore[valid-type]
    if kind in _NUMBERS:
        return isinstance(value, _NUMBERS[kind]) and not isinstance(value, bool)
    if kind is bool:
        return isinstance(value, numbers.Number) or type(value).__name__ == "bool"  # NumPy's is no number
    return kind is Any or isinstance(value, kind)


def _in_words(annotation: Any) -> str:
    """Describe a type for a message."""
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind in _UNIONS:
        return " or ".join(
            dict.fromkeys(_in_words(alternative) for alternative in inner if alternative is not types.NoneType)
        )
    if kind in _LISTS:
        return f"a list (each {_in_words(inner[0])})"
    return _IN_WORDS.get(kind, kind.__name__)
