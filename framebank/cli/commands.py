"""Making commands from the options' definitions, and the root command that lists them by job."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import framebank
from framebank.options.commands import options_of
from framebank.options.definition import Keyword, keywords_with_options
from framebank.spelling import FLAGS

HEADINGS = ("Extract", "Look after a store", "Search", "Export and import", "Train", "Evaluate", "Serve")
"""The groups of commands, in the order in which a user meets them."""


class _RootCommand(TyperGroup):
    """Lists the commands under their headings, and checks the arguments of whichever is called."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        # Typer has headings only in Rich's help, which is slow to import and draws boxes into logs.
        width = max(map(len, self.commands))
        for heading in HEADINGS:
            rows = [
                (name.ljust(width), command.get_short_help_str(formatter.width - 6 - width))
                for name, command in self.commands.items()
                if getattr(command, "rich_help_panel", None) == heading
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        _refuse_repeats(ctx, name, command, arguments)
        return name, command, arguments


def _refuse_repeats(parent: Any, name: str | None, command: Any, arguments: list[str]) -> None:
    """Refuse an option that is given twice and takes one value. Typer would keep the last value, and say nothing."""
    # A resilient parse raises nothing, and leaves every other mistake to the real one.
    context = command.context_class(command, info_name=name, parent=parent, resilient_parsing=True)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
            context.fail(f"{option.opts[0]} is given {count} times, and takes one value.")
    if rest and isinstance(command, TyperGroup) and rest[0] in command.commands:
        _refuse_repeats(context, rest[0], command.commands[rest[0]], rest[1:])


app = typer.Typer(
    cls=_RootCommand, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(framebank.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Extract features from videos, and search them by text.

    Exit status: 0 all done; 1 the job could not run; 2 a wrong call; 3 done, but some inputs failed.
    """


class _LazyCommand(TyperCommand):
    """A command whose flags are made when they are first needed. Making those of all would slow down every start."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        del self.params

    @functools.cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        def stand_in(): ...  # type: ignore[no-untyped-def]  # Typer reads parameters only from a function

        keywords = vars(self.callback)["list_keywords"]()
        vars(stand_in)["__signature__"] = inspect.Signature([_typer_parameter(keyword) for keyword in keywords])
        alone = typer.Typer(add_completion=False)
        alone.command()(stand_in)
        return typer.main.get_command(alone).params


def command(name: str, heading: str | None = None, parent: typer.Typer = app) -> Callable[[Callable[..., None]], None]:
    """Register a function as a command.

    If `options_of` knows the name, the function's first parameter receives those options, checked. Its parameters
    that are annotated with an `Option` are the flags and arguments that only the command has.
    """

    def register(function: Callable[..., None]) -> None:
        def list_keywords() -> list[Keyword]:
            definition, added = options_of(name), inspect.signature(function).parameters.values()
            shared = definition.on_command_line() if definition else {}
            return [*shared.values(), *keywords_with_options(added).values()]

        def run(**values: Any) -> None:
            if (definition := options_of(name)) is None:
                return function(**values)
            options = definition(**{keyword: values.pop(keyword) for keyword in definition.on_command_line()})
            options.check_stores()
            return function(options, **values)

        run.__annotations__ = {}
        vars(run).update(__signature__=inspect.Signature(), list_keywords=list_keywords)
        parent.command(name.split()[-1], cls=_LazyCommand, help=function.__doc__, rich_help_panel=heading)(run)

    return register


def _typer_parameter(keyword: Keyword) -> inspect.Parameter:
    """Return the parameter from which Typer makes an option's flag or argument."""
    parameter, option = keyword
    has_default = parameter.default is not parameter.empty
    is_required = not has_default if option.is_required is None else option.is_required
    default = ... if is_required else parameter.default if has_default else None
    metavar = option.placeholder or "|".join(option.choices) or None
    help = option.help and re.sub(r"\{(\w+)\}", lambda named: FLAGS.spell(named[1]), option.help)
    if option.is_argument:
        info = typer.Argument(default, metavar=metavar, help=help)
    else:
        flag = FLAGS.spell(parameter.name)
        info = typer.Option(default, flag, metavar=metavar, help=help, envvar=option.variable)
    annotation = keyword.command_type | None if default is None else keyword.command_type
    return inspect.Parameter(parameter.name, parameter.KEYWORD_ONLY, default=info, annotation=annotation)
