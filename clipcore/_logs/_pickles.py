"""A pickle's plain data. Whatever it names is replaced by a stub, so nothing of it is run."""

import pickle
from typing import IO, Any


class Stub(dict[object, Any]):
    """Stands for a class, a function or an object, with any items that it has as a mapping."""

    parts: list[Any]
    """Whatever else it would have been made of: arguments, state and list items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stub":
        stub = dict.__new__(Stub)  # `cls` is itself a stub when a pickle builds an instance.
        stub.parts = [args, kwargs]
        return stub

    def __call__(self, *args: Any) -> "Stub":
        return Stub.__new__(Stub, *args)

    def append(self, part: object) -> None:
        self.parts.append(part)

    __setstate__ = add = append


# The same as `pickle.Unpickler`, in Python. The one in C builds instances only of real classes,
# and takes gigabytes for a damaged index.
class _InertUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Stub:
        return Stub()

    def persistent_load(self, pid: object) -> Stub:
        return Stub()


def inert_load(stream: IO[bytes]) -> Any:
    """It raises `ValueError` if the pickle is damaged."""
    try:
        return _InertUnpickler(stream, encoding="latin-1").load()
    except OSError:
        raise
    except Exception:  # The documentation allows a damaged pickle to raise nearly anything.
        raise ValueError("its pickle does not add up") from None
