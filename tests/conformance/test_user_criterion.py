"""A criterion written from docs/criteria.md alone runs unchanged everywhere."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clipcore
from drivers import NumPy, f32


class TwiceTheLastThree(clipcore.Criterion):
    """Limits the norm to twice the geometric mean of the last three norms."""

    def init(self, xp, groups):
        return {"count": xp.zeros(groups, dtype=xp.int32), "logs": xp.zeros((groups, 3))}

    def step(self, xp, state, x):
        level = xp.exp(xp.mean(state["logs"], axis=1))
        limit = xp.where(state["count"] >= 3, 2 * level, xp.inf)
        logs = xp.concat([state["logs"][:, 1:], xp.log(x)[:, None]], axis=1)
        return limit, level, {"count": xp.minimum(state["count"] + 1, 3), "logs": logs}


def test_a_users_criterion_clips_skips_idle_tensors_and_resumes(make):
    rule = clipcore.clip_norm(TwiceTheLastThree(), scope="tensor")
    clip = make(rule)
    for a, b in [(1, 5), (2, 0), (4, 5)]:
        assert clip([f32(a), f32(b)]) == [a, b]
    saved = json.loads(json.dumps(clip.state_dict()))
    resumed = make(rule)
    resumed.load_state_dict(saved)
    assert_allclose(resumed([f32(50), f32(50)]), [[2], [50]], rtol=1e-5)


class Delayed(clipcore.Criterion):
    def init(self, xp, groups):
        return {"a": xp.full(groups, 9.0), "b": xp.full(groups, 9.0)}

    def step(self, xp, state, x):
        return state["b"], state["b"], {"a": x, "b": state["a"]}


def test_state_may_move_between_keys(make):
    assert_allclose(make(clipcore.clip_norm(Delayed())).feed([1, 2, 8, 8]), [1, 2, 1, 2])


class Careless(clipcore.Criterion):
    def init(self, xp, groups):
        return {"level": xp.ones(groups)}

    def step(self, xp, state, x):
        return state["level"], -x, {"level": xp.log(-x)}


def test_a_careless_criterion_cannot_poison_the_gradients_or_the_state(make):
    clip = make(clipcore.clip_norm(Careless()))
    assert clip.feed([4, 4]) == [1, 1]
    assert clip.state_dict()["history"] == {"level": [1]}


def everything(xp, x):
    """Use each documented name of `xp` once, and return a row of results for each norm."""
    row = xp.stack([x, 2 * x + 0.25, -x], axis=1)
    big, index = x > 2, xp.astype(x > 2, xp.int32)[:, None]
    floats = [
        *(getattr(xp, name)(x) for name in UNARY),
        *(getattr(xp, name)(row, axis=1) for name in ("sum", "mean", "min", "max")),
        xp.hypot(x, x + 1),
        xp.minimum(x, 2.0) + xp.maximum(2.0, x) + xp.clip(x, 2.0, 3.0) + xp.e * xp.pi,
        xp.zeros(x.shape) + xp.ones(x.shape[0]) + xp.full(x.shape, 0.5) + xp.full_like(x, 3),
        xp.where(big, xp.zeros_like(x), xp.ones_like(x)) + xp.asarray(2.0, dtype=x.dtype),
        xp.reshape(xp.take_along_axis(row, index, axis=1), (-1,)),
        xp.broadcast_to(xp.sum(xp.astype(xp.arange(4), x.dtype)), x.shape),
        xp.minimum(x, xp.finfo(x.dtype).max) + xp.astype(xp.astype(x, xp.float32), x.dtype),
    ]
    flags = [
        xp.isfinite(xp.where(big, xp.inf, x)) | xp.zeros(x.shape, dtype=xp.bool),
        xp.isinf(xp.where(big, xp.inf, x)),
        xp.isnan(xp.where(big, xp.nan, x)),
        xp.logical_or(xp.logical_and(big, x > 3), xp.logical_not(big)),
        xp.any(row > 4, axis=1),
        xp.all(row > -2, axis=1),
    ]
    columns = [*floats, *(xp.astype(flag, x.dtype) for flag in flags)]
    return xp.concat([column[:, None] for column in columns], axis=1)


UNARY = "abs ceil exp expm1 floor log log1p round sign sqrt square tanh".split()  # noqa: SIM905


class Everything(clipcore.Criterion):
    def init(self, xp, groups):
        return {"results": xp.zeros((groups, 29))}

    def step(self, xp, state, x):
        return xp.full_like(x, xp.inf), x, {"results": everything(xp, x)}


def test_every_listed_function_agrees_with_numpy(make):
    norms = [1.5, 2.5, 3.25]
    clip = make(clipcore.clip_norm(Everything(), scope="tensor"))
    clip([f32(norm) for norm in norms])
    expected = everything(np, np.array(norms))
    assert_allclose(clip.state_dict()["history"]["results"], expected, rtol=1e-5)


def test_the_docs_list_what_is_tested():
    page = (Path(__file__).parents[2] / "docs/criteria.md").read_text()
    table = page.split("## The `xp` namespace")[1].split("\n## ")[0]
    listed = {
        name for line in re.findall(r"^\|.*", table, re.M) for name in re.findall(r"`(\w+)`", line)
    }
    typed = {*clipcore.Namespace.__annotations__, *vars(clipcore.Namespace)}
    assert listed == {name for name in typed if not name.startswith("_")}
    assert listed == {*UNARY, *re.findall(r"xp\.(\w+)", Path(__file__).read_text()), "min", "max"}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ([np.zeros(3)], "dict of named arrays"),
        ({"level": np.zeros(1)}, "'level' must be an array with `groups` rows"),
        ({"level": np.full(3, np.inf)}, "'level' must hold finite"),
    ],
)
def test_a_wrong_init_raises_with_the_reason(state, cause):
    class Wrong(Careless):
        def init(self, xp, groups):
            return state

    with pytest.raises(ValueError, match=cause):
        clipcore.clip_norm(Wrong())


def test_a_step_that_changes_a_shape_raises_with_the_key():
    class Wrong(Careless):
        def step(self, xp, state, x):
            return x, x, {"level": xp.concat([x, x])}

    with pytest.raises(ValueError, match=r"Wrong.step changed the shape of 'level'"):
        NumPy(clipcore.clip_norm(Wrong())).feed([1])


def test_another_criterions_state_is_refused():
    saved = NumPy(clipcore.clip_norm(Careless())).state_dict()
    with pytest.raises(clipcore.StateError, match=r"'Careless'.*'Delayed'"):
        NumPy(clipcore.clip_norm(Delayed())).load_state_dict(saved)
