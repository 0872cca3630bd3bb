"""A table's cell as the text that is stored, and the items of a cell that is a list."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_STRING = rf"""u?(?:'(?:[^'\\\n\r\0]|{_ESCAPE})*+'|"(?:[^"\\\n\r\0]|{_ESCAPE})*+")"""
_LITERAL = rf"{_STRING}|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?(?:e[+-][0-9]++)?|True|False|None|nan|<NA>"
# NumPy 2 writes a scalar in a list as `np.str_('sea')`.
_ITEM = re.compile(rf"np\.\w++\(({_LITERAL})\)|({_LITERAL})")
_WITH_COMMAS = rf"(?:(?:{_ITEM.pattern})\s*+,\s*+)*+(?:{_ITEM.pattern})?+"
_WITH_SPACES = rf"(?:(?:{_ITEM.pattern})(?:\s++|(?=\])))*+"
_PYTHON_LIST = re.compile(
    rf"(?P<array>array\()?(?P<items>\[\s*+(?:{_WITH_COMMAS}|{_WITH_SPACES})\s*+\])(?(array)(?:,\s*+dtype=[^()]++)?\))"
    # A tuple has a comma. `(2019)` is a text, and so is an accountant's `(1,234)`.
    rf"|\((?![0-9]++,[0-9])(?=(?:{_ITEM.pattern})\s*+,){_WITH_COMMAS}\)"
    rf"|\{{(?=['\"]){_WITH_COMMAS}\}}"
)
_WORDS = {"True": "true", "False": "false", "None": "", "nan": "", "<NA>": ""}


def cell_text(value: Any) -> str:
    """Return any cell as text: lists, objects and truth values as JSON, and nothing as ""."""
    if type(value) is str:
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict | bool)
        else str(value).strip()
    )


def values_in(cell: str) -> list[str]:
    """Return the items of a cell that is a list as JSON, Python or NumPy write one, and otherwise the cell alone."""
    if not cell.startswith(("[", "(", "{", "array([")):
        return [cell]
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(cell, parse_float=str)  # `1.10` keeps its digits
            is_nested = any(isinstance(item, list | dict) for item in items)
            return [cell_text(item) for item in (json.loads(cell) if is_nested else items)]
    if written := _PYTHON_LIST.fullmatch(cell):
        return [_item_text(wrapped or bare) for wrapped, bare in _ITEM.findall(written["items"] or cell)]
    return [cell]


def _item_text(literal: str) -> str:
    if literal.endswith(("'", '"')):
        return cell_text(ast.literal_eval(literal) if "\\" in literal else literal.removeprefix("u")[1:-1])
    return _WORDS.get(literal, literal)
