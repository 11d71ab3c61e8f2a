"""`attach` with real packages' optimizers. `--every-optimizer` runs all, and not a typical few."""

import contextlib
import copy
import inspect
import math
import random
import warnings

import muon
import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

import clipcore
import clipcore_torch
from torch_training import timm_optim

LIMIT = 0.05
RULE = clipcore.chain(clipcore.skip_above(1e4), clipcore.clip_norm(LIMIT))
TYPICAL = [
    "torch.AdamW",
    "timm.Lookahead",
    "timm.Adahessian",
    "pytorch_optimizer.TRAC",
    "pytorch_optimizer.Lookahead",
    "pytorch_optimizer.ScheduleFreeWrapper",
    "pytorch_optimizer.SAM",
    "pytorch_optimizer.WSAM",
    "schedulefree.AdamWScheduleFree",
    "schedulefree.AdamWScheduleFreeClosure",
    "schedulefree.ScheduleFreeWrapper",
    "muon.SingleDeviceMuon",
]
REFUSED = {"LBFGS", "BSAM", "WSAM", "LookSAM", "FriendlySAM", "GSAM", "LOMO", "AdaLOMO"}
# Without these they do not move so small a model in so few steps.
SETTINGS = {
    "AdaShift": {"keep_num": 2},
    "AliG": {"max_lr": 0.1},
    "SGDP": {"lr": 0.01},
    "TRAC": {"s_prev": 0.1},
}


def every_kind():
    packages = {
        "torch": torch.optim,
        "timm": timm_optim(),
        "pytorch_optimizer": pytorch_optimizer,
        "schedulefree": schedulefree,
        "muon": muon,
    }
    found = {}
    for package, module in packages.items():
        kinds = [kind for kind in vars(module).values() if inspect.isclass(kind)]
        if package == "timm":
            infos = map(module.get_optimizer_info, module.list_optimizers())
            kinds += [info.opt_class for info in infos if inspect.isclass(info.opt_class)]
        if package == "pytorch_optimizer":
            kinds += map(module.load_optimizer, module.get_supported_optimizers())
        for kind in kinds:
            steps = issubclass(kind, Optimizer) or "Wrapper" in kind.__name__
            if steps and kind is not Optimizer and kind.__module__.startswith(package):
                found[f"{package}.{kind.__name__}"] = kind
    return found


KINDS = every_kind()


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", KINDS if metafunc.config.option.every_optimizer else TYPICAL)


def construct(kind, model):
    """Try the ways in which optimizers take their parameters."""
    params, takes = list(model.parameters()), inspect.signature(kind).parameters
    groups = [{"params": params[:1], "use_muon": True}, {"params": params[1:], "use_muon": False}]
    first = next(iter(takes))
    if first in ("optimizer", "base_optimizer", "base"):
        # schedulefree's wrapper takes only a base without state.
        base = SGD if kind.__module__.startswith("schedulefree") else AdamW
        return kind(base(params, 0.01), **SETTINGS.get(kind.__name__, {}))
    if "rho_scheduler" in takes:
        base = AdamW(params)
        rates = pytorch_optimizer.CosineScheduler(base, t_max=20, max_lr=0.01)
        rho = pytorch_optimizer.ProportionScheduler(rates, max_lr=0.01)
        return kind(params, base, model, rho)
    known = {"base_optimizer": AdamW, "model": model, "params": params, "num_data": 16, "lr": 0.01}
    known |= {"num_iterations": 9, "num_steps": 9, "total_steps": 9, "max_steps": 9}
    needed = {k: v for k, v in known.items() if k in takes and takes[k].default is takes[k].empty}
    needed |= SETTINGS.get(kind.__name__, {})
    for given in (model, params) if first == "model" else (params, groups, model):
        with contextlib.suppress(Exception):
            return kind(**needed | {first: given})
    return kind(**needed | {first: params})


def run(kind, factors, *, closure, set_up=lambda optimizer: None, by_hand=False):
    """Train with a batch for each factor. A batch's data depends on the finite ones before it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
    optimizer = construct(kind, model)
    set_up(optimizer)
    getattr(optimizer, "train", lambda: None)()
    needs_graph = any(word in kind.__name__.lower() for word in ("hessian", "sophiah"))
    scale = optimizer.scaler.loss_scale if hasattr(optimizer, "scaler") else 1
    for index, factor in enumerate(factors):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(factors[:index].count(1))
        batch = torch.randn(2, 16, 8)  # Enough rows for gradients of full rank.

        @torch.enable_grad()
        def backward(batch=batch, factor=factor, clips=by_hand):
            model.zero_grad()
            loss = (model(batch[0]) - batch[1]).square().mean() * factor
            if scale == 1:
                loss.backward(create_graph=needs_graph)
            else:
                optimizer.backward(loss)
            if clips:
                grads = [param.grad.detach() for param in model.parameters()]
                norm = torch.cat(grads).double().norm().item()
                for grad in grads:
                    grad *= LIMIT * scale / norm
            return loss

        if hasattr(optimizer, "first_step"):
            backward(clips=False)
        if closure:
            optimizer.step(backward)
        elif hasattr(optimizer, "first_step"):
            optimizer.first_step()
            backward()
            optimizer.second_step()
        else:
            backward()
            optimizer.step()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


@pytest.mark.parametrize("closure", [False, True], ids=["plain", "closure"])
def test_each_optimizer_is_clipped_once_a_step_and_skipped_bit_for_bit_or_refused(name, closure):
    kind, good = KINDS[name], [1] * 8
    warnings.simplefilter("ignore")
    clip = clipcore_torch.Clipper(RULE)
    if kind.__name__ in REFUSED or kind.__name__.endswith("Closure"):
        with pytest.raises(ValueError, match=r": (use|call|attach|leave) "):
            run(kind, good, closure=closure, set_up=clip.attach)
        return
    if closure and kind is pytorch_optimizer.SafeFP16Optimizer:
        pytest.skip("it copies the gradients before it calls the closure, so it lags a step")
    try:
        expected = run(kind, good, closure=closure, by_hand=True)
    except Exception as error:
        pytest.skip(f"it does not train this way without clipcore: {name}, {error!r:.80}")
    if not expected.isfinite().all() or torch.equal(expected, run(kind, [], closure=closure)):
        pytest.skip(f"it learns nothing without clipcore: {name}")

    clean = run(kind, good, closure=closure, set_up=copy.copy(clip).attach)
    # Batches are skipped at the start, in the middle, and where Lookahead's period ends.
    troubled = run(
        kind,
        [math.nan, 1, 1, 1e8, 1, 1, math.nan, 1, 1e8, 1, 1, 1],
        closure=closure,
        set_up=clip.attach,
    )
    assert torch.equal(clean, troubled)
    counts = [clip.metrics()[key] for key in ("steps", "clipped_steps", "skipped_steps")]
    assert counts == [12, 8, 4]
    torch.testing.assert_close(clean, expected, rtol=1e-2, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_each_step_is_bounded_and_a_loose_bound_changes_no_bit(name):
    kind, ratio = KINDS[name], 1e-5
    if kind.__name__ in REFUSED or kind.__name__.endswith("Closure"):
        pytest.skip("attach refuses it")
    try:
        start, plain = (run(kind, [1] * steps, closure=False) for steps in (0, 4))
    except Exception as error:
        pytest.skip(f"it does not train this way without clipcore: {name}, {error!r:.80}")
    if not plain.isfinite().all() or (plain - start).norm() < 10 * ratio * start.norm():
        pytest.skip(f"it hardly moves without clipcore: {name}")
    loose, tight = (
        run(kind, [1] * 4, closure=False, set_up=clipcore_torch.clip_update(r).attach)
        for r in (1e9, ratio)
    )
    assert torch.equal(loose, plain)
    assert 0 < (tight - start).norm() < 4.1 * ratio * start.norm()


def test_the_advice_in_a_refusal_works():
    def attach_to_base(optimizer):
        clip.attach(optimizer.base_optimizer)

    for kind, clip, set_up in [
        (pytorch_optimizer.FriendlySAM, clipcore_torch.clip_norm(LIMIT), attach_to_base),
        (pytorch_optimizer.FriendlySAM, clipcore_torch.clip_norm(LIMIT, nonfinite="raise"), None),
        (
            schedulefree.AdamWScheduleFreeClosure,
            clipcore_torch.clip_norm(LIMIT, nonfinite="zero"),
            None,
        ),
    ]:
        found = run(kind, [1] * 4, closure=True, set_up=set_up or clip.attach)
        torch.testing.assert_close(found, run(kind, [1] * 4, closure=True, by_hand=True))
        assert clip.metrics()["clipped_steps"] == 4
