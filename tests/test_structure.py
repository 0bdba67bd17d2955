"""Rules about the source that `make lint` has no check for."""

import ast
import collections
import graphlib

import grimp

from support import ROOT

SOURCE = ROOT / "src/otel_ml"


def test_no_module_imports_itself_by_any_way():
    """The lint compares siblings, and so misses a cycle through a package's `__init__`."""
    graph = grimp.build_graph("otel_ml", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}

    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_have_one_name():
    homes = collections.defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    del homes["OtelMLCallback"]  # Released under this name for each framework.

    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_the_entry_points_lie_loose():
    loose = {path.name for path in SOURCE.glob("*.py")}

    assert loose == {"__init__.py", "__main__.py", "_version.py", "testing.py"}
