"""`attach([first, second])` has to equal one optimizer that does the work of both."""

import copy
import gc
import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import clipcore
import clipcore_torch
from torch_training import RULE, adamw, batches, by_hand, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")
DATA = batches(nan_at=[5])


def halves(model, kind=torch.optim.AdamW, **options):
    return [kind(layer.parameters(), 0.05, weight_decay=0, **options) for layer in model[::2]]


def train(model, optimizers, data=DATA, order=lambda step: (0, 1), set_to_none=True):
    for step, batch in enumerate(data):
        loss_of(model, batch).backward()
        for position in order(step):
            optimizers[position].step()
            optimizers[position].zero_grad(set_to_none)


def assert_as_by_hand(model, clip, build=adamw):
    weights, norms = by_hand(DATA, build)
    assert_close(list(model.parameters()), weights)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-4, atol=0)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("order", [lambda _: (0, 1), lambda n: (n % 2, 1 - n % 2)])
def test_several_optimizers_share_one_norm_one_observation_and_one_skip(order, set_to_none):
    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    clip.attach(optimizers := halves(model), model)
    train(model, optimizers, DATA, order, set_to_none)
    assert_as_by_hand(model, clip)
    assert (clip.metrics()["steps"], clip.metrics()["skipped_steps"]) == (12, 1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch.optim has no Muon yet")
def test_muon_beside_adamw_shares_one_norm():
    class Both:
        def __init__(self, model):
            params = list(model.parameters())
            self.each = [torch.optim.Muon(params[::2], 0.05), torch.optim.AdamW(params[1::2], 0.05)]

        def step(self):
            for optimizer in self.each:
                optimizer.step()

        def zero_grad(self):
            for optimizer in self.each:
                optimizer.zero_grad()

    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    clip.attach(optimizers := Both(model).each)
    train(model, optimizers)
    weights, norms = by_hand(DATA, Both)
    # Muon works in bfloat16, where PyTorch's epsilon can tip a rounding.
    assert_close(list(model.parameters()), weights, rtol=0, atol=5e-3)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=0.01, atol=0)


@pytest.mark.parametrize("rule", [clipcore.step_guard(), clipcore.clip_update(0.01)])
def test_the_update_is_bounded_as_for_one_optimizer(rule):
    model, alone = make_model(), make_model()
    clip, expected = clipcore_torch.Clipper(rule), clipcore_torch.Clipper(rule)
    clip.attach(optimizers := halves(model), model)
    expected.attach(single := adamw(alone), alone)
    train(model, optimizers, order=lambda n: (n % 2, 1 - n % 2))
    train(alone, [single], order=lambda _: (0,))
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert clip.state_dict() == expected.state_dict()
    assert clip.metrics()["bounded_steps"] > 0


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loop", ["plain", "unscales first", "updates after each"])
def test_a_grad_scaler_unscales_each_optimizer_once(fused, loop):
    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    clip.attach(optimizers := halves(model, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for batch in DATA:
        model.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        for optimizer in optimizers if loop == "unscales first" else ():
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
            if loop == "updates after each" or optimizer is optimizers[-1]:
                scaler.update()
    assert_as_by_hand(model, clip)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("overflows", [0, 1])
def test_an_overflow_in_one_optimizer_skips_both(overflows, set_to_none):
    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    clip.attach(optimizers := halves(model))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, batch in enumerate(batches()):
        model.zero_grad(set_to_none)
        scaler.scale(loss_of(model, batch)).backward()
        if step == 5:
            model[2 * overflows].bias.grad[0] = math.inf
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert_as_by_hand(model, clip)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("second_rule", [RULE, clipcore.step_guard()])
def test_a_later_clipper_learns_nothing_from_a_skipped_step(second_rule):
    def trained(build, order):
        model, clip = make_model(), clipcore_torch.Clipper(second_rule)
        optimizers = build(model)
        for each in (clipcore_torch.no_op(), clip):
            each.attach(optimizers, model)
        for step, batch in enumerate(batches()):
            model.zero_grad()
            loss_of(model, batch).backward()
            if step in (4, 7):  # The other optimizer's gradients stay finite.
                model[0].bias.grad[0] = math.nan
            for position in order(step):
                optimizers[position].step()
        return model.state_dict(), clip.state_dict()

    weights, state = trained(halves, lambda n: (n % 2, 1 - n % 2))
    expected_weights, expected_state = trained(lambda model: [adamw(model)], lambda _: (0,))
    assert state == expected_state
    assert_close(weights, expected_weights, rtol=0, atol=0)


def test_a_skip_of_one_optimizer_leaves_the_other_clipped():
    model, clip = make_model(), clipcore_torch.clip_norm(0.01)
    first, second = halves(model)
    clipcore_torch.no_op().attach(first)
    clip.attach([first, second])
    loss_of(model, DATA[0]).backward()
    model[0].bias.grad[0] = math.nan
    first.step(), first.zero_grad(), second.step()
    norm = torch.cat([param.grad.flatten() for param in model[2].parameters()]).norm()
    assert norm.item() == pytest.approx(0.01)


def test_zeroing_may_not_hide_an_overflow_from_the_scaler():
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    clipcore_torch.no_op(nonfinite="zero").attach(optimizers := halves(model))
    scaler.scale(loss_of(model, DATA[0])).backward()
    with pytest.raises(ValueError, match=r"scaler\.unscale_ on each"):
        scaler.step(optimizers[0])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_new_gradients_are_never_stepped_on_an_old_decision(set_to_none):
    model, clip = make_model(), clipcore_torch.clip_norm(0.01)
    clip.attach(optimizers := halves(model))
    loss_of(model, DATA[0]).backward()
    optimizers[0].step()
    model.zero_grad(set_to_none)
    loss_of(model, DATA[1]).backward()
    with pytest.warns(UserWarning, match="as in a GAN"):
        optimizers[1].step()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    assert (norm.item(), clip.metrics()["steps"]) == (pytest.approx(0.01), 2)


def test_gradients_that_share_a_buffer_stay_one_step():
    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    sizes = [param.numel() for param in model.parameters()]
    for param, part in zip(model.parameters(), torch.zeros(sum(sizes)).split(sizes), strict=True):
        param.grad = part.view_as(param)
    clip.attach(optimizers := halves(model))
    train(model, optimizers, set_to_none=False)
    assert_as_by_hand(model, clip)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_attached_to_the_copies(duplicate):
    model, clip = make_model(), clipcore_torch.Clipper(RULE)
    handle = clip.attach(optimizers := halves(model), model)
    train(model, optimizers, DATA[:4])
    new_model, new_optimizers, new_clip, new_handle = duplicate((model, optimizers, clip, handle))
    train(new_model, new_optimizers, DATA[4:])
    assert_as_by_hand(new_model, new_clip)
    new_handle.remove()
    train(new_model, new_optimizers, DATA[:1])
    assert (clip.metrics()["steps"], new_clip.metrics()["steps"]) == (4, 12)


def test_invalid_lists_attach_to_nothing():
    model, clip = make_model(), clipcore_torch.spike_guard()
    first, second = halves(model)
    for given, error in [
        ([], "empty"),
        ([first, first], "same parameter"),
        ([first, adamw(model)], "same parameter"),
        ([first, torch.optim.LBFGS(model[2].parameters())], "L-BFGS"),
    ]:
        with pytest.raises(ValueError, match=error):
            clip.attach(given)
    clip.attach(second)
    with pytest.raises(ValueError, match="already"):
        clip.attach([first, second])
    assert "step" not in vars(first)


def test_attaching_twice_warns_and_still_clips_each_apart():
    model, clip = make_model(), clipcore_torch.clip_norm(0.1)
    first, second = halves(model)
    clip.attach(first)
    with pytest.warns(UserWarning, match=r"attach\(\[first, second\]\)"):
        clip.attach(second)
    loss_of(model, DATA[3]).backward()
    first.step(), second.step()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    assert norm.item() == pytest.approx(np.hypot(0.1, 0.1))


def test_a_replaced_or_dropped_optimizer_gets_no_warning():
    model, clip = make_model(), clipcore_torch.clip_norm(0.1)
    gc.disable()
    try:
        clip.attach(adamw(make_model()))
        handles = [clip.attach(adamw(model)), clip.attach(adamw(model))]
    finally:
        gc.enable()
    assert len(set(handles)) == 2
