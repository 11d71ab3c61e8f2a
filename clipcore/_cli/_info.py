"""`clipcore info`: what a bug report needs to say about the installation."""

import contextlib
import platform
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

from clipcore._errors import printable
from clipcore._version import __version__

# Each with the other names under which it is distributed.
_PACKAGES = {
    "numpy": (),
    "torch": (),
    "triton": ("pytorch-triton",),
    "lightning": ("pytorch-lightning",),
    "transformers": (),
    "accelerate": (),
    "deepspeed": (),
    "jax": (),
    "jaxlib": (),
    "optax": (),
    "tensorflow": ("tensorflow-cpu", "tf-nightly"),
    "tf-keras": ("tf-keras-nightly",),
    "keras": ("keras-nightly",),
    "matplotlib": (),
    "tensorboard": ("tb-nightly",),
}


def render() -> str:
    facts = {
        "clipcore": f"{__version__} in {Path(__file__).parents[1]}",
        "Python": f"{platform.python_version()} ({platform.python_implementation()})",
        "Platform": platform.platform(),
    }
    missing = []
    for name, other_names in _PACKAGES.items():
        found = dict(_installed(name, *other_names))
        facts |= found
        if not found:
            missing.append(name)
    if "torch" in facts:
        facts["CPU kernel"] = _kernel()
    if missing:
        facts["Not found"] = ", ".join(missing)
    width = max(map(len, facts)) + 2
    return "\n".join(f"{name:<{width}}{printable(value)}" for name, value in facts.items())


def _kernel() -> str:
    """What PyTorch's adapter uses on a CPU. Only loading it can tell."""
    try:
        return str(import_module("clipcore_torch._compute._native").describe())
    except Exception as error:  # A broken installation is what this command is for.
        return f"unknown, as clipcore_torch fails to import: {error!r}"


def _installed(*names: str) -> Iterator[tuple[str, str]]:
    """From the metadata, since an import takes seconds, and may be the very thing that fails."""
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield name, str(metadata.version(name))
