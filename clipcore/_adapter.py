"""Helpers for an adapter's `__init__`."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from clipcore._rule import Rule

P = ParamSpec("P")
T = TypeVar("T")


def require(adapter: str, extra: str, *frameworks: str) -> None:
    for framework in frameworks:
        if importlib.util.find_spec(framework) is None:
            raise ModuleNotFoundError(
                f"{adapter} needs {framework}. Install the extra clipcore[{extra}]: in a checkout "
                f'of clipcore, pip install ".[{extra}]"',
                name=framework,
            )


def native(preset: Callable[P, Rule], adapt: Callable[[Rule], T]) -> Callable[P, T]:
    """`preset` with the same arguments and docstring, returning an adapter's own object."""

    @functools.wraps(preset)
    def build(*args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(preset(*args, **kwargs))

    returned = adapt if isinstance(adapt, type) else inspect.signature(adapt).return_annotation
    build.__module__ = adapt.__module__.partition(".")[0]
    build.__annotations__ = {**preset.__annotations__, "return": returned}
    vars(build)["__signature__"] = inspect.signature(preset).replace(return_annotation=returned)
    return build
