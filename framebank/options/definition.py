"""How options are defined, checked, and turned into a public function's signature."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import (
    Annotated,
    Any,
    NamedTuple,
    ParamSpec,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from framebank.arguments import check_choice

Parameters = ParamSpec("Parameters")
Given = TypeVar("Given", bound="Options")
Result = TypeVar("Result")


class Option(NamedTuple):
    """Annotates a field that the command line has too. A field without one is a keyword of Python only."""

    help: str | None = None
    """It names another option by its keyword in braces."""
    placeholder: str | None = None
    """What stands for the value in the help. Without one, the choices are shown."""
    typed_as: Any = None
    """The type on the command line, if it is neither the field's number or bool, nor one string."""
    choices: Sequence[str] = ()
    check: Callable[[Any], object] | None = None
    """Raises `UsageError` for a value that is out of range. It is not called with None."""
    is_argument: bool = False
    """Whether the command takes the value by position, with no flag."""
    is_required: bool | None = None
    """Whether the command needs it, if that differs from the function."""
    variable: str | None = None
    """An environment variable from which the command takes it."""


class Keyword(NamedTuple):
    """A parameter of a function, with the `Option` that it is annotated with."""

    parameter: inspect.Parameter
    option: Option

    @property
    def command_type(self) -> Any:
        """The type of the value on the command line."""
        annotation = self.parameter.annotation
        kinds = set(get_args(annotation) or [annotation]) - {types.NoneType}
        return self.option.typed_as or (kinds.pop() if kinds in ({int}, {float}, {bool}) else str)


def keywords_with_options(parameters: Iterable[inspect.Parameter]) -> dict[str, Keyword]:
    """Return, by name, the parameters that are annotated with an `Option`."""
    annotated = (parameter for parameter in parameters if get_origin(parameter.annotation) is Annotated)
    return {
        p.name: Keyword(p.replace(annotation=p.annotation.__origin__), *p.annotation.__metadata__) for p in annotated
    }


@dataclass_transform()
class Options:
    """The base of each function's options, and of the groups that functions share. A subclass is a dataclass.

    Making an instance checks its values, which is why a command makes one before it imports its function.
    """

    def __init_subclass__(cls) -> None:
        # Each generated method is compiled at every start, so only `__init__` is.
        dataclasses.dataclass(cls, repr=False, eq=False)

    def __post_init__(self) -> None:
        for name, (_, option) in self.on_command_line().items():
            if (value := getattr(self, name)) is not None:
                if option.choices:
                    check_choice(name, value, option.choices)
                if option.check:
                    option.check(value)

    def check_stores(self) -> None:
        """Refuse a store that the function reads, if it is missing or lacks a model that is named.

        The function finds that out too, but only after it has imported torch, so a command calls this first.
        """

    def keywords(self, *groups: type["Options"], **changes: object) -> dict[str, Any]:
        """Return the values by name, to pass them on: all of them, or those that these groups define."""
        names = (parameter.name for group in groups or [type(self)] for parameter in group.parameters())
        return {name: getattr(self, name) for name in names} | changes

    @classmethod
    @functools.cache
    def parameters(cls) -> list[inspect.Parameter]:
        """Return the fields as parameters: those taken by position, a class's keywords, and then those it inherits."""
        fields: dict[str, dataclasses.Field[Any]] = vars(cls)["__dataclass_fields__"]
        names = dict.fromkeys(name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in fields)
        parameters = (
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
                annotation=field.type,
            )
            for field in map(fields.__getitem__, names)
        )
        return sorted(parameters, key=lambda parameter: parameter.kind)

    @classmethod
    @functools.cache
    def on_command_line(cls) -> dict[str, Keyword]:
        """Return the fields that the command has too."""
        return keywords_with_options(cls.parameters())


def takes(
    definition: Callable[Parameters, Given], **types_by_name: object
) -> Callable[[Callable[[Given], Result]], Callable[Parameters, Result]]:
    """Give a function of one `Options` value the signature of that class, for callers and for type checkers.

    `types_by_name` are the types that the class names in quotes, because importing them there would be slow.
    """

    def decorate(job: Callable[[Given], Result]) -> Callable[Parameters, Result]:
        @functools.wraps(job)
        def function(*values: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            return job(definition(*values, **keywords))

        hints, returned = get_type_hints(definition, localns=types_by_name), job.__annotations__["return"]
        parameters = [p.replace(annotation=hints[p.name]) for p in definition.parameters()]  # type: ignore[attr-defined]
        function.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": returned}
        vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
        return function

    return decorate
