"""Filtering tables that are written out in a test."""

from framebank.pipeline.filters.conditions import parse_where


def passing_rows(where, rows, known=()):
    """Return the numbers of the rows that pass. Empty cells are left out, as a store leaves them out."""
    table = [(f"v{n}", {name: cell for name, cell in row.items() if cell}) for n, row in enumerate(rows)]
    passes = parse_where(where).bind(table, "the table", lambda: [*known, *(name for row in rows for name in row)])
    numbers, by_name = [n for n, (_, row) in enumerate(table) if passes(row)], passes.by_name()
    assert numbers == [n for n, (name, _) in enumerate(table) if by_name(name)]
    return numbers


def passing_cells(where, cells):
    """Return the cells that pass, of a table whose one column is `x`."""
    return [cells[n] for n in passing_rows(where, [{"x": cell} for cell in cells], ["x"])]
