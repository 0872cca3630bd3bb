"""Copying the entries that one store lacks from another. docs/internals.md has the rules, "Copies"."""
