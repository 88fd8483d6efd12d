"""The package's modules import each other in one direction."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support.factories import ROOT


def list_imports(path):
    """Lists the modules that `path` imports from, also inside a function or under `TYPE_CHECKING`."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom) and node.level)
    return [resolve_name("." * node.level + (node.module or ""), package) for node in nodes]


def test_there_is_no_import_cycle():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): list_imports(path)
        for path in (ROOT / "modeling_hhrrs").rglob("*.py")
    }
    order = list(TopologicalSorter(imports).static_order())  # a cycle raises an error that lists its modules
    assert order.index("modeling_hhrrs.generation") < order.index("modeling_hhrrs.modeling_hhrrs")
