"""The rules of docs/architecture.md."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "lightning_ctc"
LAYERS = [
    "app",
    "comparison",
    "linear",
    "trained",
    "callbacks",
    "reporting",
    "engine",
    "correction",
    "policy",
    "capture",
    "data",
    "tasks",
    "losses",
    "priors",
    "metrics",
]
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(tree):
    return [
        node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_ctc.")
    ]


def private_names(tree):
    nodes = list(ast.walk(tree))
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def check(path):
    tree = TREES[path]
    assert [node.module for node in imports(tree) if depth(node.module.split(".")[1]) < depth(path.parts[0])] == [], (
        path
    )
    assert [alias.name for node in imports(tree) for alias in node.names if alias.name.startswith("_")] == [], path
    read = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()")
    }
    assert read & (EVERY_PRIVATE_NAME - private_names(tree)) == set(), path


EVERY_PRIVATE_NAME = set().union(*map(private_names, TREES.values()))


def test_imports_point_down_and_no_module_reads_anothers_private_names():
    for path in TREES:
        # These only export public names.
        if path.as_posix() not in ("__init__.py", "__main__.py", "priors/__init__.py"):
            check(path)
