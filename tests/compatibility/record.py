"""Records what a release saves, into tests/data/. Nothing recorded is ever recorded again.

Usage, in tests/ and with that release installed: python -m compatibility.record FORMAT
It adds the scenarios that the format lacks. Run it again with `torchrun -m` to add DeepSpeed's.
"""

import inspect
import json
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path

from compatibility import runs, scenarios

DATA = Path(__file__).parents[1] / "data"
MODULES = [
    "clipcore",
    "clipcore_jax",
    "clipcore_keras",
    "clipcore_tensorflow",
    "clipcore_torch",
    "clipcore_torch.lightning",
    "clipcore_torch.transformers",
]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def members(kind):
    """A class's public methods and properties, without those that it inherits from a framework."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("clipcore")]
    names = {name for base in own for name in vars(base)}
    called = ("__init__", "__call__", "__enter__", "__exit__")
    return sorted(name for name in names if not name.startswith("_") or name in called)


def signatures():
    """Each public name with its parameters, or with None if it cannot be called."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            found[path] = parameters(value) if inspect.isfunction(value) else None
            for member in members(value) if inspect.isclass(value) else ():
                is_method = inspect.isfunction(method := getattr(value, member))
                found[f"{path}.{member}"] = parameters(method) if is_method else None
    return found


def write(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    with path.open("w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from compatibility import attached  # Only here, since Keras's cases may run without PyTorch.

    version = int(sys.argv[1])
    folder = DATA / f"format_{version}"
    folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    is_new = not (folder / "outputs.json").exists()
    outputs = {} if is_new else json.loads((folder / "outputs.json").read_text())
    for kind in [*scenarios.of_format(version), *attached.of_format(version)]:
        can_run = issubclass(kind, attached.DeepSpeedCheckpoint) == ("RANK" in os.environ)
        if can_run and kind.__name__ not in outputs:
            outputs[kind.__name__] = kind().resume(kind().save(folder, runs.FORMATS[version]))
    write(folder / "outputs.json", outputs)
    if is_new:
        write(folder / "signatures.json", signatures())
