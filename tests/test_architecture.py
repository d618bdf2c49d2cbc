"""The rules that docs/architecture.md states, checked on the source."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import torchdrop as td
from torchdrop import extend

PACKAGE = Path(td.__file__).parent
TREES = {
    ".".join(("torchdrop", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
# Each may import only from its own line and from the lines above it.
LAYERS = [
    "errors plugins old_pickles",
    "engine.torch_internals engine.tensors engine.memory",
    "engine.recording engine.anatomy",
    "engine.patching",
    "engine.method",
    "engine.loss engine.placement",
    "engine.checks",
    "engine.state engine.step engine.call engine.handle engine",
    "extend",
    "noises objectives",
    "spec applying",
    "callbacks diagnostics pruning",
    "storage settings",
    "data scoring",
    "linear_probe",
    "tasks",
    "training report",
    "study.runner",
    "study inference",
    "cli estimators __main__",
]
METHODS = [
    name for name in TREES if name.startswith(("torchdrop.noises.", "torchdrop.objectives."))
]


def imports(module):
    """The project's modules that a module imports, inside functions and for types too."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            inner = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in TREES else base for name in inner}
    return (found & TREES.keys()) - {module}


def layer(module):
    prefixes = {f"torchdrop.{name}.": i for i, line in enumerate(LAYERS) for name in line.split()}
    return prefixes[max((p for p in prefixes if f"{module}.".startswith(p)), key=len)]


def private_attributes(tree):
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_"
    }


def defined_names(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def test_there_is_no_import_circle():
    # The package's own __init__ imports nothing until a name is asked for.
    graph = {name: imports(name) for name in TREES if name != "torchdrop"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 100


def test_no_layer_imports_one_above_it():
    pairs = [(a, b) for a in TREES for b in imports(a) if "torchdrop" not in (a, b)]
    assert [(a, b) for a, b in pairs if layer(b) > layer(a)] == []


@pytest.mark.parametrize("module", METHODS)
def test_a_built_in_method_is_written_with_public_names_alone(module):
    tree = TREES[module]
    assert imports(module) <= {"torchdrop.extend", *METHODS}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchdrop"):
            names = {alias.name for alias in node.names}
            assert not any(name.startswith("_") for name in names)
            assert node.module != "torchdrop.extend" or names <= set(extend.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in extend.__all__:
            assert node.attr in getattr(extend, node.value.id).__all__
    own = defined_names(tree)
    assert private_attributes(tree) <= own
    bases = [getattr(extend, name) for name in extend.__all__]
    assert not {name for name in own if name and name[0] == "_" and name[-1] != "_"} & {
        name for base in bases if isinstance(base, type) for name in dir(base)
    }


def test_built_in_methods_use_only_the_members_that_the_manual_lists():
    manual = (PACKAGE.parents[1] / "docs" / "extending.md").read_text("utf-8")
    classes = [getattr(extend, name) for name in extend.__all__]
    members = {
        name
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        and any(getattr(c, "__name__", "") == node.name and c.__module__ == module for c in classes)
        for name in [
            *(item.name for item in node.body if isinstance(item, ast.FunctionDef)),
            *(item.target.id for item in node.body if isinstance(item, ast.AnnAssign)),
            *(
                item.attr
                for item in ast.walk(node)
                if isinstance(item, ast.Attribute) and isinstance(item.ctx, ast.Store)
            ),
        ]
        if name[0] != "_"
    }
    used = {n.attr for m in METHODS for n in ast.walk(TREES[m]) if isinstance(n, ast.Attribute)}
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", manual))))
    assert len(used & members) > 40
    assert (used & members) - listed == set()
    assert set(extend.__all__) - listed == set()


def test_torchs_private_names_are_in_one_file():
    library = {
        name: tree
        for name, tree in TREES.items()
        if name != "torchdrop" and layer(name) <= layer("torchdrop.diagnostics")
    }
    ours = set().union(*map(defined_names, library.values()))
    not_torchs = {"_replace", "_getframe", "_logger_connector"}  # namedtuple, sys and Lightning
    users = {name for name, tree in library.items() if private_attributes(tree) - ours - not_torchs}
    assert users == {"torchdrop.engine.torch_internals"}
