"""Refusing an option that is given twice and takes one value. Typer would keep the last value, and say nothing."""

from collections import Counter
from typing import Any

from typer.core import TyperGroup, TyperOption


class RepeatRefusingGroup(TyperGroup):
    """The root command, which checks the arguments of whichever command or subcommand is called."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        _refuse_repeats(ctx, name, command, arguments)
        return name, command, arguments


def _refuse_repeats(parent: Any, name: str | None, command: Any, arguments: list[str]) -> None:
    # A resilient parse raises nothing, and leaves every other mistake to the real one.
    context = command.context_class(command, info_name=name, parent=parent, resilient_parsing=True)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
            context.fail(f"{option.opts[0]} is given {count} times, and takes one value.")
    if rest and isinstance(command, TyperGroup) and rest[0] in command.commands:
        _refuse_repeats(context, rest[0], command.commands[rest[0]], rest[1:])
