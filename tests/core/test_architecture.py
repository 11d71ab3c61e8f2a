"""The structure that docs/architecture.md describes, read from the source."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import clipcore
from clipcore._rules._rule import PRESETS

ROOT = Path(__file__).parents[2]
LAYERS = [
    {"_types", "_errors", "_old_names", "_version"},
    {"_numerics"},
    {"_settings"},
    {"_criteria"},
    {"_ops"},
    {"_engine"},
    {"_rules"},
    {"_replay", "_logs", "_guard"},
    {"_report"},
    {"_stateful"},
    {"_numpy", "_cli"},
    {"", "__main__"},
]
TORCH_LAYERS = [
    {"_compute"},
    {"_params"},
    {"_runtime"},
    {"_attach"},
    {"_origin"},
    {"_integrations"},
    {"_clipper", "_drop_ins"},
    {"_guard"},
    {"_callbacks"},
    {"", "lightning", "transformers"},
    {"axolotl", "swift"},
]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("backends", "__init__"))


FILES = sorted([*ROOT.glob("clipcore/**/*.py"), *ROOT.glob("backends/**/*.py")])
TREES = {module_name(path): ast.parse(path.read_text()) for path in FILES}
CORE = [name for name in TREES if name.partition(".")[0] == "clipcore"]
ADAPTERS = [name for name in TREES if name not in CORE]
TORCH = [name for name in TREES if name.partition(".")[0] == "clipcore_torch"]


def imports(module):
    """Every module that it imports, also inside functions and for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            full = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in TREES else node.module for name in full)


@pytest.mark.parametrize(
    ("modules", "layers"), [(CORE, LAYERS), (TORCH, TORCH_LAYERS)], ids=["core", "torch"]
)
def test_each_folder_imports_only_downward(modules, layers):
    def layer_of(module):
        folder = "".join(module.split(".")[1:2])
        return next(i for i, layer in enumerate(layers) if folder in layer), folder

    for module in modules:
        layer, folder = layer_of(module)
        for other_layer, other in (layer_of(name) for name in imports(module) if name in modules):
            assert other == folder or other_layer < layer, (module, other)


def test_no_part_of_the_torch_adapter_reaches_into_another_objects_private_members():
    """A module may use those of its own classes, and a subclass its base's."""
    for module in (name for name in TORCH if not name.endswith("._internals")):
        used = [node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)]
        own = {
            "_replace",
            "_fields",
            "_runtime",
            *(node.attr for node in used if isinstance(node.ctx, ast.Store)),
        }
        classes = [node.name for node in TREES[module].body if isinstance(node, ast.ClassDef)]
        owners = {"self", "super()", "StatefulClipper", *classes}
        for node in used:
            if re.match("_[a-z]", node.attr) and node.attr not in own:
                assert ast.unparse(node.value) in owners, module


def test_importing_the_torch_adapter_patches_nothing():
    code = """
import inspect, sys
import torch, torch._dynamo

def snapshot():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch")]
    classes = [v for module in modules for v in vars(module).values() if isinstance(v, type)]
    found = ((owner, k, v) for owner in modules + classes for k, v in vars(owner).items())
    return {(id(owner), name): value for owner, name, value in found if inspect.isfunction(value)}

before = snapshot()
import clipcore_torch
after = snapshot()
print([key[1] for key, value in before.items() if after.get(key) is not value])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_the_core_imports_no_framework():
    readers = {
        "clipcore._logs._checkpoints": {"h5py"},
        "clipcore._cli._output": {"tqdm"},
        "clipcore._cli._main": {"_clipcore_run"},
        "clipcore._logs._orbax": {"orbax", "jax", "etils"},
    }
    own = ({name.partition(".")[0] for name in imports(m)} - readers.get(m, set()) for m in CORE)
    packages = set().union(*own)
    for_plots_and_event_files = {"matplotlib", "tensorboard", "google"}
    assert packages - sys.stdlib_module_names - for_plots_and_event_files == {"clipcore", "numpy"}


def test_there_is_no_import_cycle():
    graph = {module: {name for name in imports(module) if name in TREES} for module in TREES}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(TREES)


def attributes(tree):
    """The attributes that it reads, or names in `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_a_frameworks_private_parts_are_used_in_one_file():
    outside = {
        name: tree
        for name, tree in TREES.items()
        if not name.endswith(("._internals", "._patches"))
    }
    ours = {"_replace", "__init__", "__name__", "__module__", "__reduce__", "__self__", "__dict__"}
    ours |= {
        "_fields",
        "__stderr__",
        "__code__",
        "__qualname__",
        "__closure__",
        "__reduce_ex__",
        "__prepare_scriptable__",
    }
    for node in (node for tree in outside.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    for module in set(ADAPTERS) & set(outside):
        used = set(attributes(TREES[module]))
        assert {name for name in used if name.startswith("_")} <= ours, module
        assert not used & {"currentframe", "f_back"}, module


def test_no_adapter_knows_a_rule():
    """Its `__init__` exports them, and that is all."""
    for module in (name for name in ADAPTERS if "." in name):
        nodes = list(ast.walk(TREES[module]))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= {node.name for node in nodes if isinstance(node, ast.alias)}
        assert not used & (set(PRESETS) - {"partition"}), module  # str has a `partition` too.


def test_no_named_tuple_in_the_core_has_a_property():
    """PyTorch 2.8 cannot compile one."""
    classes = [n for module in CORE for n in ast.walk(TREES[module]) if isinstance(n, ast.ClassDef)]
    tuples = [node for node in classes if "NamedTuple" in map(ast.unparse, node.bases)]
    assert [node.name for node in tuples if "@property" in ast.unparse(node)] == []


def test_the_registry_holds_what_is_exported():
    exported = {name: getattr(clipcore, name) for name in clipcore.__all__}
    returned = {n: getattr(v, "__annotations__", {}).get("return") for n, v in exported.items()}
    assert {n: v for n, v in exported.items() if returned[n] is clipcore.Rule} == PRESETS


def test_a_misspelt_function_in_a_criterion_fails_mypy(tmp_path):
    page = (ROOT / "docs/criteria.md").read_text()
    example = re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1]
    (tmp_path / "right.py").write_text(example)
    (tmp_path / "wrong.py").write_text(example.replace("xp.where", "xp.wehre"))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--no-pretty"]
    command += ["--config-file=", f"--cache-dir={ROOT / '.mypy_cache/criterion'}"]
    files = [tmp_path / "right.py", tmp_path / "wrong.py"]
    done = subprocess.run([*command, *files], capture_output=True, text=True, cwd=ROOT)
    (error,) = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert re.search(r'wrong\.py:\d+: error: "Namespace" has no attribute "wehre"', error)


def test_each_test_file_is_named_for_a_module_or_a_folder_of_the_source():
    """A second file for one module adds a topic to the name. PyTorch's folder is `torch`."""
    packages = {"core": "clipcore"} | {
        f"backends/{name.partition('clipcore_')[2]}": name for name in ADAPTERS if "." not in name
    }
    for folder, package in packages.items():
        for path in (ROOT / "tests" / folder).rglob("test_*.py"):
            inner = path.parent.relative_to(ROOT / "tests" / folder).parts
            parent = ".".join([package, *(f"_{part}" for part in inner)])
            modules = [
                name.rpartition(".")[2] for name in TREES if name.rpartition(".")[0] == parent
            ]
            names = {path.parent.name, *(module.strip("_") for module in modules)}
            if path.name not in ("test_architecture.py", "test_back_ends.py"):
                assert re.fullmatch(rf"test_({'|'.join(names)})(_\w+)?", path.stem), path
