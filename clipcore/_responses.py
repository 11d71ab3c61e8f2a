"""Responses: how far back a score over its threshold is pulled."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from clipcore import _settings
from clipcore._types import Array

ResponseFunction: TypeAlias = Callable[[Array, Array], Array]
Response: TypeAlias = Literal["reciprocal", "mean", "max"] | ResponseFunction


def reciprocal_clipping(score: Array, threshold: Array) -> Array:
    """`threshold² / score`: the larger the spike, the further it is pulled back."""
    return threshold * threshold / score


def mean_clipping(score: Array, threshold: Array) -> Array:
    """0: back to the mean."""
    return threshold * 0


def max_clipping(score: Array, threshold: Array) -> Array:
    """`threshold`: back to the boundary."""
    return threshold


_BY_NAME = {"reciprocal": reciprocal_clipping, "mean": mean_clipping, "max": max_clipping}


def checked_response(response: Response) -> Response:
    if callable(response) or (isinstance(response, str) and response in _BY_NAME):
        return response
    expected = "'reciprocal', 'mean', 'max' or a function of (score, threshold)"
    raise _settings.invalid("response", response, expected)


def respond(response: Response, score: Array, threshold: Array) -> Array:
    return (_BY_NAME[response] if isinstance(response, str) else response)(score, threshold)
