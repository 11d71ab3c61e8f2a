"""The replacements for the clipping functions in `torch.nn.utils`."""

import fractions
import inspect
import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore_torch


def parameter(*grad, **options):
    param = nn.Parameter(torch.zeros(len(grad), **options))
    param.grad = torch.tensor(grad, **options).to(param.dtype)
    return param


def trained_once(model, inputs):
    model(inputs).square().sum().backward()
    return model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (0.5,)),
        ("clip_grad_norm_", (0.5, "inf")),
        ("clip_grad_norm_", (torch.tensor(0.5), 1, True, False)),
        ("clip_grad_norm_", (1e9,)),
        ("clip_grad_norm_", ("0.5", "3")),
        ("clip_grad_norm_", (fractions.Fraction(1, 2),)),
        ("clip_grad_norm_", (0,)),
        ("clip_grad_norm_", (True, 0)),
        ("clip_grad_norm_", (0.001, -1.5)),
        ("clip_grad_norm_", (0.001, "-inf")),
        ("clip_grad_value_", (0.1,)),
        ("clip_grad_value_", (0,)),
        ("clip_grad_value_", (torch.tensor([0.1]),)),
    ],
)
def test_drop_ins_agree_with_torchs(name, arguments):
    ours, theirs = getattr(clipcore_torch, name), getattr(torch.nn.utils, name)
    results = []
    for function in (ours, theirs):
        torch.manual_seed(0)
        model = trained_once(nn.Linear(4, 3), torch.randn(5, 4))
        # PyTorch documents a float, and does not convert max_norm in every release.
        limit = arguments[0] if function is ours else float(arguments[0])
        returned = function(model.parameters(), limit, *arguments[1:])
        defaults = [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        results.append((returned, [p.grad for p in model.parameters()], defaults))
    assert_close(results[0][:2], results[1][:2])
    assert results[0][2] == results[1][2]


@pytest.mark.parametrize("norm_type", [2, 1, 0.5, "inf", 0])
@pytest.mark.parametrize("limit", [0.5, 1e3])
def test_the_two_halves_of_the_drop_in_agree_with_torchs(norm_type, limit):
    def run(module):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.zeros(shape)) for shape in [(3, 4), (), (5,), (2,)]]
        for param in params[:-1]:
            param.grad = torch.randn(param.shape)
        norm = module.get_total_norm((p.grad for p in params[:-1]), norm_type)
        assert module.clip_grads_with_norm_(params, limit, norm) is None
        of_weights = module.get_total_norm(nn.Parameter(torch.ones(4)), norm_type)
        return norm, of_weights, module.get_total_norm([]), [p.grad for p in params]

    assert_close(run(clipcore_torch), run(nn.utils))
    for name in ("get_total_norm", "clip_grads_with_norm_"):
        ours, theirs = (inspect.signature(getattr(m, name)) for m in (clipcore_torch, nn.utils))
        assert list(ours.parameters) == list(theirs.parameters)


def test_a_nonfinite_total_norm_does_not_spread():
    param = nn.Parameter(torch.zeros(1))
    param.grad, bad = torch.tensor([5.0]), torch.tensor(math.inf)
    clipcore_torch.clip_grads_with_norm_(param, 1, clipcore_torch.get_total_norm([param.grad, bad]))
    assert param.grad == 5
    with pytest.raises(RuntimeError, match="non-finite"):
        clipcore_torch.get_total_norm(bad, error_if_nonfinite=True)


def test_drop_ins_handle_invalid_input():
    params = [parameter(math.inf, math.nan), parameter(5)]
    assert clipcore_torch.clip_grad_norm_(params, 1).isnan()
    with pytest.raises(RuntimeError, match="non-finite"):
        clipcore_torch.clip_grad_norm_(params, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="could not convert"):
        clipcore_torch.clip_grad_norm_(params, "large")
    assert params[1].grad == 5
    clipcore_torch.clip_grad_value_(params, 2)
    assert_close(params[0].grad, torch.tensor([2, math.nan]), equal_nan=True)
    assert params[1].grad == 2


def outcome_of(function, *arguments):
    """Return what a call warns of, and the start of its error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            function(*arguments)
        except RuntimeError as error:
            return str(error).partition(", so it")[0]
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("norm_type", [0.1, 1, 2, 3.5, math.inf, 0, -0.1, -1, -2, -3.5, -math.inf])
def test_the_drop_in_raises_where_torchs_does(norm_type):
    for value in (math.inf, -math.inf, math.nan, 0.0, 2.0):
        for grads in ([[value]], [[value, value], [value]], [[value, 1.0]], [[1.0], [value]]):
            ours, theirs = (
                outcome_of(function, [parameter(*grad) for grad in grads], 1, norm_type, True)
                for function in (clipcore_torch.clip_grad_norm_, nn.utils.clip_grad_norm_)
            )
            assert ours == theirs, grads


def test_the_drop_in_warns_where_torchs_does_and_of_a_limit_that_ruins_the_gradients():
    for empty in (lambda: (p for p in ()), list):
        ours = outcome_of(clipcore_torch.clip_grad_norm_, empty(), 1)
        assert ours == outcome_of(nn.utils.clip_grad_norm_, empty(), 1)
    param = parameter(3, 4)
    with pytest.warns(UserWarning, match="max_norm is negative"):
        clipcore_torch.clip_grad_norm_([param], -2.5)
    assert param.grad.tolist() == [-1.5, -2]
