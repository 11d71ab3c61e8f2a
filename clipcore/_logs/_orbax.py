"""Reads Orbax checkpoints: their JSON, the shapes of all arrays, and the values of a few."""

import contextlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from clipcore._logs._files import LogError

KeyPath: TypeAlias = tuple[str, ...]
"""The keys that lead to an array. The first is the name of the checkpoint's item, or is empty."""

# These are the names of Orbax's files.
_STEP_METADATA = "_CHECKPOINT_METADATA"
_TREE_METADATA = "_METADATA"
_JSON_ITEM = "metadata"
_UNFINISHED_SUFFIX = ".orbax-checkpoint-tmp"


def is_orbax(folder: Path) -> bool:
    """Return whether the folder is one step's checkpoint, or one item of that."""
    return any(os.path.isfile(folder / name) for name in (_STEP_METADATA, _TREE_METADATA))


def is_unfinished(path: Path) -> bool:
    return _UNFINISHED_SUFFIX in str(path)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (LogError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        cause = f"{type(error).__name__}: {error}"[:100]
        raise LogError(f"the Orbax checkpoint is incomplete or damaged: {cause}") from None


@_translate_errors()
def read_json_items(folder: Path) -> dict[str, Any]:
    """Return what `JsonSave` wrote, by the item's name."""
    files = _find_items(folder, _JSON_ITEM)
    return {item: json.loads(file.read_bytes()) for item, file in files.items()}


@_translate_errors()
def read_shapes(folder: Path) -> dict[KeyPath, tuple[int, ...]]:
    """Return the shapes of all arrays, in the order of the pytrees that were saved."""
    shapes = {}
    for item, file in _find_items(folder, _TREE_METADATA).items():
        handler = _import_orbax().PyTreeCheckpointHandler()
        leaves = _flatten(item, handler.metadata(_to_orbax_folder(file)).tree)
        # Orbax returns dicts, which are sorted. Only its file keeps the order of the fields.
        for entry in json.loads(file.read_bytes())["tree_metadata"].values():
            path = (item, *(str(key["key"]) for key in entry["key_metadata"]))
            if (shape := getattr(leaves.get(path), "shape", None)) is not None:
                shapes[path] = tuple(shape)
    return shapes


@_translate_errors()
def read_arrays(folder: Path, wanted: Collection[KeyPath]) -> dict[KeyPath, Any]:
    """Read only these arrays, into NumPy, whatever devices they were saved from."""
    arrays: dict[KeyPath, Any] = {}
    for item, file in _find_items(folder, _TREE_METADATA).items():
        if not any(path[0] == item for path in wanted):
            continue
        ocp = _import_orbax()
        from jax import tree_util

        handler = ocp.PyTreeCheckpointHandler()
        tree = handler.metadata(_to_orbax_folder(file)).tree
        targets = [0 if path in wanted else ocp.PLACEHOLDER for path in _flatten(item, tree)]
        as_numpy = [ocp.RestoreArgs(restore_type=np.ndarray)] * len(targets)
        structure = tree_util.tree_structure(tree)
        request = ocp.args.PyTreeRestore(
            item=tree_util.tree_unflatten(structure, targets),
            restore_args=tree_util.tree_unflatten(structure, as_numpy),
        )
        arrays |= _flatten(item, handler.restore(_to_orbax_folder(file), args=request))
    return {path: arrays[path] for path in wanted}


def _find_items(folder: Path, file_name: str) -> dict[str, Path]:
    """Return each item's file of this name. If the folder is itself an item, its name is empty."""
    if (folder / file_name).is_file():
        return {"": folder / file_name}
    files = sorted(folder.glob(f"*/{file_name}"))
    return {file.parent.name: file for file in files if file.is_file()}


def _flatten(item: str, tree: Any) -> dict[KeyPath, Any]:
    from jax import tree_util

    return {
        (item, *(tree_util.keystr((key,), simple=True) for key in path)): leaf
        for path, leaf in tree_util.tree_leaves_with_path(tree)
    }


def _to_orbax_folder(file: Path) -> Any:
    from etils import epath

    return epath.Path(file.parent.resolve())


def _import_orbax() -> Any:
    # JAX would otherwise claim the accelerator, on which the run may still be going.
    os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        import orbax.checkpoint
    except ImportError:
        raise LogError(
            "reading Orbax's checkpoints needs the extra clipcore[orbax]: "
            "pip install orbax-checkpoint"
        ) from None
    logging.getLogger("absl").setLevel(logging.ERROR)
    return orbax.checkpoint
