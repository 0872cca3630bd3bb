"""The command that serves a store."""

from typing import TYPE_CHECKING

import framebank
from framebank.cli.commands import command

if TYPE_CHECKING:
    from framebank.options.searching import ServeOptions


@command("serve", "Serve")
def serve(options: "ServeOptions") -> None:
    """Serve a search page and an HTTP API."""
    framebank.serve(**options.keywords())
