"""The import rules of the package and of the tests, and the examples in the package's docstrings."""

import ast
import doctest
import importlib
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers.paths import REPOSITORY_ROOT

PACKAGE_NAME = "lightning_noisegrad"
PACKAGE_DIRECTORY = REPOSITORY_ROOT / PACKAGE_NAME
SUBPACKAGE_PATHS = sorted(PACKAGE_DIRECTORY.glob("*/**/*.py"))
LIGHTNING_PACKAGES = {"lightning", "pytorch_lightning", "lightning_fabric"}
# Each layer may import only itself and the layers before it.
LAYERS = (
    "errors",
    "torch_internals",
    "lightning_internals",
    "data",
    "model",
    "tasks",
    "adapter",
    "fisher",
    "detection",
    "attribution",
    "calibration",
    "serving",
    "evaluation",
    "selection",
    "reporting",
    "engine",
    "callbacks",
    "demo",
)
LIGHTNING_LAYERS = ("lightning_internals", "callbacks", "demo")


def get_module_name(path):
    return ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)


def get_layer(path):
    return path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")


def list_layer_paths(layer):
    paths = [path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")) if get_layer(path) == layer]
    assert paths, f"The layer {layer!r} has no modules."
    return paths


@cache
def list_ast_nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


@cache
def list_imports(path):
    """Return the parts of each absolute name that `path` imports, also in functions or for type checking."""
    parent_name = get_module_name(path).rpartition(".")[0]
    names = []
    for node in list_ast_nodes(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_name = resolve_name("." * node.level + (node.module or ""), parent_name)
            names += [f"{module_name}.{alias.name}" for alias in node.names]
    return [tuple(name.split(".")) for name in names]


def find_imports(paths, predicate):
    """Return a description of each import in `paths` whose name parts satisfy `predicate`."""
    return [
        f"{get_module_name(path)} imports {'.'.join(parts)}"
        for path in paths
        for parts in list_imports(path)
        if predicate(parts)
    ]


def test_every_module_belongs_to_a_layer():
    layers = {get_layer(path) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert layers - {"__init__", "__main__"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_earlier_layers(layer):
    allowed_names = set(LAYERS[: LAYERS.index(layer) + 1])
    if layer == "demo":  # it imports the public names, as a user would
        allowed_names.update(importlib.import_module(PACKAGE_NAME).__all__)

    def is_forbidden(parts):
        return parts[0] == PACKAGE_NAME and allowed_names.isdisjoint(parts[1:2])

    assert find_imports(list_layer_paths(layer), is_forbidden) == []


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer not in LIGHTNING_LAYERS])
def test_layer_does_not_import_lightning(layer):
    assert find_imports(list_layer_paths(layer), lambda parts: parts[0] in LIGHTNING_PACKAGES) == []


def test_selection_does_not_import_torch():
    assert find_imports(list_layer_paths("selection"), lambda parts: parts[0] == "torch") == []


def test_no_test_module_is_imported():
    def is_test_module(parts):
        return parts[0].startswith("test_") or (
            parts[0] == "tests" and any(part.startswith("test_") for part in parts)
        )

    assert find_imports(sorted((REPOSITORY_ROOT / "tests").rglob("*.py")), is_test_module) == []


def test_only_internals_modules_use_private_names_of_other_libraries():
    used_names = set()
    defined_names = set()
    for path in SUBPACKAGE_PATHS:
        for parts in list_imports(path):
            if parts[0] != PACKAGE_NAME:
                used_names.update(parts)
        for node in list_ast_nodes(path):
            if isinstance(node, ast.Attribute):
                used_names.add(node.attr)
                if isinstance(node.ctx, ast.Store):
                    defined_names.add(node.attr)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined_names.add(node.id)
            elif isinstance(node, ast.FunctionDef):
                defined_names.add(node.name)
    private_names = {name for name in used_names if name.startswith("_") and not name.endswith("__")}
    assert private_names - defined_names == set()


def test_modules_have_no_import_cycle():
    graph = {}
    for path in SUBPACKAGE_PATHS:
        imported_modules = {".".join(parts[:3]) for parts in list_imports(path) if parts[0] == PACKAGE_NAME}
        graph[get_module_name(path)] = imported_modules
    sorted_modules = set(TopologicalSorter(graph).static_order())  # raises a `CycleError` on a cycle
    assert sorted_modules >= graph.keys()


def test_docstring_examples_pass():
    results = [doctest.testmod(importlib.import_module(get_module_name(path))) for path in SUBPACKAGE_PATHS]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
