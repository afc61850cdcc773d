"""The layers and the single mechanisms that `docs/architecture.md` describes."""

import ast
import inspect
import re
from pathlib import Path

import grain

from tests.helpers import ROOT

PACKAGE = ROOT / "grain_packing"
SOURCES = {
    path.relative_to(PACKAGE).as_posix().removeprefix("_src/"): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "_src" / "__init__.py"
}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}
OUTSIDE_ADAPTER = {
    name: tree for name, tree in TREES.items() if not name.startswith("grain_adapter/")
}

# A module may import from its own package and from the layers before it.
LAYERS = [
    {"core"},
    {"io", "meshes", "jax_ops"},
    {"planning", "sources", "transforms", "inspection", "jax"},
    {"grain_adapter"},
    {"checkpoint"},
    {"streaming", "random_access"},
    {"datasets", "pack", "unpack"},
    {"__init__"},
]


def get_package(module_path):
    return module_path.split("/")[0].removesuffix(".py")


def iterate_imports():
    """Yields the path of each module, and the parts of each name that it imports."""
    for module_path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = [node.module] if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    name = ".".join([*base, alias.name]).replace("._src.", ".")
                    yield module_path, name.split(".")


def find_modules(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def list_private_names(tree):
    """Returns the private attributes and methods that some code defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr if ast.unparse(node.value) == "self" else "")
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            for line in node.body:
                targets = getattr(line, "targets", [getattr(line, "target", None)])
                names.update(getattr(target, "id", "") for target in targets)
    return set(filter(is_private, names))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_run_downwards():
    layers = {name: index for index, names in enumerate(LAYERS) for name in names}
    edges = {
        (get_package(module_path), name[1])
        for module_path, name in iterate_imports()
        if name[0] == "grain_packing"
    }
    assert len(edges) > 15
    assert [(a, b) for a, b in edges if a != b and layers[b] >= layers[a]] == []


def test_core_io_and_planning_do_not_import_grain():
    users = {
        get_package(path) for path, name in iterate_imports() if name[0] == "grain"
    }
    assert "datasets" in users
    assert not users & {"core", "io", "planning"}


def test_only_the_adapter_names_grains_private_modules():
    assert set(map(get_package, find_modules(r"grain\._src"))) == {"grain_adapter"}


def test_only_the_adapter_touches_grains_private_attributes():
    grain_directory = Path(inspect.getfile(grain.MapDataset)).parent
    grain_trees = (ast.parse(f.read_text()) for f in grain_directory.rglob("*.py"))
    grain_names = set().union(*map(list_private_names, grain_trees))
    bases = (grain.MapDataset, grain.IterDataset, grain.DatasetIterator)
    inherited = {n for n in grain_names if any(hasattr(base, n) for base in bases)}
    assert {"_ctx", "_seed", "_stats", "_element_spec"} <= grain_names
    our_names = set().union(*map(list_private_names, OUTSIDE_ADAPTER.values()))
    # Hugging Face datasets have an attribute of the same name as one of Grain's.
    our_names.add("_indices")
    foreign_names = grain_names - (our_names - inherited)
    uses = []
    for module_path, tree in OUTSIDE_ADAPTER.items():
        own_names = list_private_names(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name in inherited:
                uses.append((module_path, node.name))
            elif isinstance(node, ast.Attribute) and node.attr in foreign_names:
                is_own = ast.unparse(node.value) == "self" and node.attr in own_names
                if not is_own:
                    uses.append((module_path, node.attr))
    assert uses == []


def test_no_class_uses_private_attributes_of_another():
    # Those of named tuples are public, and Hugging Face has no other name for its own.
    exempt_names = {"_asdict", "_fields", "_replace", "_indices"}
    uses = []
    for module_path, tree in OUTSIDE_ADAPTER.items():
        for definition in tree.body:
            is_class = isinstance(definition, ast.ClassDef)
            allowed = exempt_names | (
                list_private_names(definition) if is_class else set()
            )
            for node in ast.walk(definition):
                is_foreign = isinstance(node, ast.Attribute) and is_private(node.attr)
                if is_foreign and ast.unparse(node.value) not in ("self", "super()"):
                    uses += [(module_path, node.attr)] * (node.attr not in allowed)
    assert uses == []


def test_only_the_parser_matches_grains_dataset_names():
    ours = "|".join(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    pattern = rf'"(?!(?:{ours})")\w+(Map|Iter)Dataset"'
    assert find_modules(pattern) == {"grain_adapter/parser.py"}


def test_one_function_falls_back_from_columns_to_elements():
    pattern = r"(except |suppress\()[^\n]*ColumnarReadUnsupportedError"
    assert find_modules(pattern) == {"core/errors.py"}


def test_one_module_handles_raw_addresses_and_one_creates_locks():
    assert find_modules(r"import ctypes") == {"io/memory_map.py"}
    assert find_modules(r"threading\.R?Lock") == {"core/concurrency.py"}
