"""The command line that the benchmarks have in common."""

import argparse
import tempfile
from collections.abc import Collection
from pathlib import Path


def new_parser(
    description: str | None, measures: Collection[str] = (), *, keeps_stores: bool = False
) -> argparse.ArgumentParser:
    """Return a parser that takes any of the `measures`, by default all, and `--scratch` if it `keeps_stores`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    # Before Python 3.12, `choices` refuses a list as the default.
    def measure(name: str) -> str:
        if name not in measures:
            raise argparse.ArgumentTypeError(f"there is no {name!r}")
        return name

    if measures:
        listed = f"{{{','.join(measures)}}}"
        parser.add_argument("measures", nargs="*", type=measure, default=list(measures), metavar=listed)
    if keeps_stores:
        scratch = Path(tempfile.gettempdir(), "framebank-benchmarks")
        parser.add_argument("--scratch", type=Path, default=scratch, help="keeps what later runs reuse")
    return parser
