"""Orbax's checkpoints: their JSON, what arrays they list, and the values of a chosen few."""

import contextlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from numpy import ndarray

from clipcore._logs._records import LogError

Keys: TypeAlias = tuple[str, ...]
"""What leads to an array. The first is the name of the checkpoint's item, or else empty."""

_OF_A_STEP = "_CHECKPOINT_METADATA"
_OF_A_TREE = "_METADATA"
_JSON = "metadata"
_UNFINISHED = ".orbax-checkpoint-tmp"


def is_orbax(folder: Path) -> bool:
    """Whether it is one step's checkpoint, or one item of that."""
    return any(os.path.isfile(folder / mark) for mark in (_OF_A_STEP, _OF_A_TREE))


def is_unfinished(path: Path) -> bool:
    return _UNFINISHED in str(path)


def json_items(folder: Path) -> dict[str, Any]:
    """What `JsonSave` wrote, by the item's name."""
    with _reading():
        return {name: json.loads(file.read_bytes()) for name, file in _items(folder, _JSON).items()}


def array_shapes(folder: Path) -> dict[Keys, tuple[int, ...]]:
    """In the order of the pytrees that were saved."""
    shapes = {}
    with _reading():
        for item, file in _items(folder, _OF_A_TREE).items():
            found = _by_keys(item, _orbax().PyTreeCheckpointHandler().metadata(_path(file)).tree)
            # Orbax hands back dicts, which are sorted. Only the file keeps the order of fields.
            for entry in json.loads(file.read_bytes())["tree_metadata"].values():
                keys = (item, *(str(each["key"]) for each in entry["key_metadata"]))
                if (shape := getattr(found.get(keys), "shape", None)) is not None:
                    shapes[keys] = tuple(shape)
    return shapes


def read_arrays(folder: Path, wanted: Collection[Keys]) -> dict[Keys, Any]:
    """In NumPy, whatever devices they were saved from. No other array is read."""
    arrays: dict[Keys, Any] = {}
    with _reading():
        for item, file in _items(folder, _OF_A_TREE).items():
            if any(keys[0] == item for keys in wanted):
                arrays.update(_restored(item, _path(file), wanted))
    return {keys: arrays[keys] for keys in wanted}


def _restored(item: str, path: Any, wanted: Collection[Keys]) -> dict[Keys, Any]:
    ocp = _orbax()
    from jax import tree_util

    handler = ocp.PyTreeCheckpointHandler()
    tree = handler.metadata(path).tree
    structure = tree_util.tree_structure(tree)
    target = [0 if keys in wanted else ocp.PLACEHOLDER for keys in _by_keys(item, tree)]
    in_numpy = [ocp.RestoreArgs(restore_type=ndarray)] * len(target)
    request = ocp.args.PyTreeRestore(
        item=tree_util.tree_unflatten(structure, target),
        restore_args=tree_util.tree_unflatten(structure, in_numpy),
    )
    return _by_keys(item, handler.restore(path, args=request))


def _items(folder: Path, mark: str) -> dict[str, Path]:
    if (folder / mark).is_file():
        return {"": folder / mark}
    return {file.parent.name: file for file in sorted(folder.glob(f"*/{mark}")) if file.is_file()}


def _by_keys(item: str, tree: Any) -> dict[Keys, Any]:
    from jax import tree_util

    return {
        (item, *(tree_util.keystr((key,), simple=True) for key in path)): leaf
        for path, leaf in tree_util.tree_leaves_with_path(tree)
    }


def _path(file: Path) -> Any:
    from etils import epath

    return epath.Path(file.parent.resolve())


def _orbax() -> Any:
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


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LogError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        cause = f"{type(error).__name__}: {error}"[:100]
        raise LogError(f"the Orbax checkpoint is incomplete or damaged: {cause}") from None
