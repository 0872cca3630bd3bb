"""Options that take one name or several."""

from framebank.arguments import Names as Names
from framebank.arguments import listed as listed
