"""Imports go one way: between the six folders, between their subfolders, and between modules."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import framebank

ROOT = Path(__file__).parents[2]
FROM_THE_BOTTOM = ["system", "extractors", "pipeline", "heads", "index", "options", "jobs", "cli"]


def module_files():
    package = ROOT / "framebank"
    files = [path for folder in FROM_THE_BOTTOM for path in (package / folder).rglob("*.py")]
    return {".".join(path.relative_to(package).with_suffix("").parts): path for path in files}


def imports():
    """Each module with those that it imports anywhere, also inside functions and for type checking."""
    modules, graph = module_files(), {}
    for module, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [name for node in nodes for name in (node.module, *(f"{node.module}.{a.name}" for a in node.names))]
        graph[module] = {name.removeprefix("framebank.") for name in names} & modules.keys()
    return graph


@pytest.mark.slow
def test_a_folder_imports_only_from_those_below_it():
    def level(module):
        return FROM_THE_BOTTOM.index(module.split(".")[0])

    assert [
        (user, used) for user, all_used in imports().items() for used in all_used if level(used) > level(user)
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("depth", [2, None], ids=["subfolders", "modules"])
def test_there_is_no_import_circle(depth):
    def unit(module):
        return ".".join(module.split(".")[:depth])

    sorter = graphlib.TopologicalSorter()
    for user, all_used in imports().items():
        sorter.add(unit(user), *({unit(used) for used in all_used} - {unit(user)}))
    assert len(list(sorter.static_order())) > len(FROM_THE_BOTTOM)


def test_every_public_function_is_defined_in_jobs():
    functions = [getattr(framebank, name) for name in [*framebank.__all__, "open"]]
    homes = {inspect.unwrap(function).__module__ for function in functions if not isinstance(function, type)}
    assert {home.split(".")[1] for home in homes} == {"jobs"}


def test_nothing_below_the_command_line_names_a_flag():
    other_programs = r"sparse|index-url|force-reinstall|no-deps|headless|convert-to|gpus|mem\b"
    flag = re.compile(rf"(?<![\w-])--(?!{other_programs})[a-z{{]")
    below = [path for module, path in module_files().items() if not module.startswith("cli.")]
    assert [f"{path}: {line}" for path in below for line in path.read_text().splitlines() if flag.search(line)] == []
