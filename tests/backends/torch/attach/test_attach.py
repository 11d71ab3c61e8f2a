import contextlib
import copy
import math
import pickle
import types
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from torch_training import RULE, batches, by_hand, loss_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.05),
    "groups": lambda model: torch.optim.SGD(groups(model), 0.05, momentum=0.9),
    "subclass": lambda model: Subclassed(model.parameters(), 0.05),
    "fused-adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.05, fused=True),
    "fused-sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, 0.5, fused=True),
}
each_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
torch.optim.AdamW([torch.zeros(1)])  # From now on the parent class's step fires hooks too.


def train(build, rule, data, closure=None, scaler=None):
    model = make_model()
    optimizer, clip = build(model), clipcore_torch.Clipper(rule)
    clip.attach(optimizer, model)
    for batch in data:

        def backward(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        if closure == "keyword":
            assert optimizer.step(closure=backward) is not None
        elif closure == "positional":
            optimizer.step(backward)
        elif scaler:
            backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            backward()
            optimizer.step()
    return model, optimizer, clip


@each_optimizer
@pytest.mark.parametrize("closure", [None, "keyword", "positional"])
def test_an_attached_clipper_equals_a_hand_written_loop_and_survives_nans(build, closure):
    data = batches(nan_at=(0, 5))
    model, _, clip = train(build, RULE, data, closure)
    weights, norms = by_hand(data, build)
    assert_close(list(model.parameters()), weights)
    assert not torch.allclose(weights[0], by_hand(data, build, clip=False)[0][0], atol=1e-3)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-5, atol=0)
    assert (clip.metrics()["steps"], clip.metrics()["skipped_steps"]) == (len(data), 2)
    assert all(param.grad is not None for param in model.parameters())


@each_optimizer
def test_no_op_equals_the_stock_optimizer(build):
    model, _, _ = train(build, clipcore.no_op(), batches())
    assert_close(list(model.parameters()), by_hand(batches(), build, clip=False)[0], rtol=0, atol=0)


@each_optimizer
@pytest.mark.parametrize("factor", [math.nan, 1e4])
def test_a_skipped_step_changes_no_bit(build, factor):
    model, optimizer, clip = train(build, clipcore.skip_spikes(warmup_steps=8), batches())
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    skipped = clip.metrics()["skipped_steps"]
    for param in model.parameters():
        param.grad *= factor
    optimizer.step()
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert clip.metrics()["skipped_steps"] == skipped + 1
    assert not hasattr(optimizer, "found_inf")


@each_optimizer
def test_a_grad_scaler_is_undone_and_still_backs_off(build):
    data, scaler = batches(nan_at=(0, 5)), torch.amp.GradScaler("cpu", init_scale=1024)
    model, _, clip = train(build, RULE, data, scaler=scaler)
    weights, norms = by_hand(data, build)
    assert_close(list(model.parameters()), weights)
    assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-5, atol=0)
    assert scaler.get_scale() == 256


def lone(rule, optimizer=torch.optim.SGD, **options):
    weight = nn.Parameter(torch.zeros(1, device=options.pop("device", "cpu")))
    optimizer, clip = optimizer([weight], lr=1, **options), clipcore_torch.Clipper(rule)
    handle = clip.attach(optimizer)

    def step(grad):
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()
        return weight

    return step, optimizer, clip, handle


def test_skip_spikes_matches_its_formula_and_follows_a_lasting_rise():
    norms = [1, 2, 3, 2, 30, 30, 30, 2]
    step, _, clip, _ = lone(clipcore.skip_spikes(2, window=3, warmup_steps=3))
    moves = []
    for index, norm in enumerate(norms):
        before = step(0).item()
        moves.append(before - step(norm).item())
        if index >= 3:
            window = torch.tensor(norms[index - 3 : index], dtype=torch.float64)
            assert_close(clip.metrics()["limit"], (window.mean() + 2 * window.std()).item())
    assert moves == [1, 2, 3, 2, 0, 30, 30, 2]


@pytest.mark.filterwarnings("error:Detected call of", "error:Seems like")
def test_attaching_works_with_schedulers_and_ends_with_the_handle():
    step, optimizer, clip, handle = lone(clipcore.clip_norm(1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step(math.nan)
    schedule.step()
    assert step(8) == -0.5
    with pytest.raises(ValueError, match="already"):
        clip.attach(optimizer)
    handle.remove()
    assert step(8) == -4.5
    with clip.attach(optimizer):
        assert step(8) == -5
    assert step(8) == -9


def test_a_hundred_skips_in_a_row_raise_and_clipping_goes_on_afterwards():
    step, _, _, _ = lone(clipcore.clip_norm(1))
    for _ in range(99):
        step(math.nan)
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        step(math.nan)
    assert step(8) == -1


def test_a_compiled_optimizer_step_is_clipped():
    step, optimizer, clip, _ = lone(clipcore.clip_norm(1))
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    assert [step(grad).item() for grad in (8, math.nan, 8)] == [-1, -1, -2]
    assert clip.metrics()["steps"] == 3


def test_optimizers_that_cannot_be_clipped_are_refused():
    with pytest.raises(ValueError, match="L-BFGS"):
        lone(clipcore.no_op(), torch.optim.LBFGS)
    with pytest.raises(TypeError, match="Optimizer"):
        clipcore_torch.no_op().attach(make_model())


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_the_limit_on_skipped_steps_is_a_setting_that_a_copy_keeps():
    step, _, clip, _ = lone(clipcore.clip_norm(1))
    clip.max_skipped_steps = 2
    step(math.nan)
    with pytest.raises(FloatingPointError, match=r"2 steps in a row.*max_skipped_steps"):
        step(math.nan)
    clip.max_skipped_steps = None
    assert [step(math.nan).item() for _ in range(120)][-1] == 0
    clip.reset()
    assert pickle.loads(pickle.dumps(clip)).max_skipped_steps is None
    with pytest.raises(ValueError, match="max_skipped_steps must be an integer from 1"):
        clip.max_skipped_steps = 0


@pytest.mark.parametrize("closure", [False, True])
def test_a_skipped_step_does_not_run_and_returns_the_loss(closure):
    _, optimizer, _, _ = lone(clipcore.clip_norm(1))
    (weight,), finished = optimizer.param_groups[0]["params"], []
    weight.grad = torch.tensor([math.nan])
    assert optimizer.step(*[lambda: 7] * closure) == (7 if closure else None)
    assert weight.grad.isnan()
    optimizer.register_step_post_hook(lambda *_: finished.append(True))
    optimizer.step(*[lambda: 7] * closure)
    assert finished == []


def test_a_hook_from_before_attach_still_comes_first():
    weight = nn.Parameter(torch.zeros(1))
    optimizer, clip = torch.optim.SGD([weight], 1), clipcore_torch.clip_norm(2)
    optimizer.register_step_pre_hook(lambda *_: weight.grad.mul_(factor) and None)
    clip.attach(optimizer)
    for factor in (8, math.nan):  # noqa: B007
        weight.grad = torch.ones(1)
        optimizer.step()
    assert (weight.item(), clip.metrics()["skipped_steps"]) == (-2, 1)


@pytest.mark.parametrize("kind", [torch.optim.SGD, Subclassed])
def test_a_step_through_a_reference_from_before_is_clipped_once(kind):
    weight, plain = (nn.Parameter(torch.zeros(1)) for _ in "12")
    optimizer, reference = kind([weight], lr=1), kind([plain], lr=1)
    step, clip = optimizer.step, clipcore_torch.clip_norm(2)
    clip.attach(optimizer)
    told = pytest.warns(UserWarning, match="from before attach|a gradient holds")
    with told as caught:
        for grad in (8.0, math.nan, 1.0):
            weight.grad = torch.tensor([grad])
            step()
    for grad in (2.0, 1.0):
        plain.grad = torch.tensor([grad])
        reference.step()
    assert (weight, clip.metrics()["steps"], len(caught)) == (plain, 3, 1 + (kind is Subclassed))


def test_a_scheduler_made_first_survives_attaching_and_removing():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 1)
    schedule, before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), optimizer.step
    weight.grad = torch.tensor([math.nan])
    with clipcore_torch.clip_norm(2).attach(optimizer), warnings.catch_warnings(action="error"):
        with pytest.warns(UserWarning, match="skipped"):
            optimizer.step()
        schedule.step()
    assert optimizer.step is before


def interrupt(*_):
    raise KeyboardInterrupt


@each_optimizer
@pytest.mark.parametrize("where", ["register_step_pre_hook", "register_step_post_hook"])
def test_an_exception_inside_a_step_leaves_nothing_behind(build, where):
    model, optimizer, clip = train(build, clipcore.clip_norm(0.01), batches(2))
    attributes = set(vars(optimizer))
    with getattr(optimizer, where)(interrupt), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    before = model[0].weight.clone()
    loss_of(model, batches()[0]).backward()
    optimizer.step()
    assert (set(vars(optimizer)), clip.metrics()["clipped_norm"]) == (attributes, 0.01)
    assert clip.metrics()["steps"] == 4
    assert not torch.equal(before, model[0].weight)


@each_optimizer
def test_a_run_with_a_grad_scaler_goes_on_after_a_caught_error(build):
    model, scaler, data = make_model(), torch.amp.GradScaler("cpu"), batches(nan_at=[1])
    optimizer = build(model)
    clipcore_torch.autoclip(30, nonfinite="raise").attach(optimizer)
    for batch in data:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        with contextlib.suppress(FloatingPointError):
            scaler.step(optimizer)
        scaler.update()
    assert_close(list(model.parameters()), by_hand(data, build)[0])


def test_a_step_patched_on_the_instance_is_still_clipped_after_a_caught_error():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 1)
    original = optimizer.step

    def step(self):
        return original()

    optimizer.step = types.MethodType(step, optimizer)
    clipcore_torch.clip_norm(1, nonfinite="raise").attach(optimizer)
    for grad in (8, math.nan, 8, 8):
        weight.grad = torch.tensor([float(grad)])
        with contextlib.suppress(FloatingPointError):
            optimizer.step()
    assert weight == -3


def via_pickle(objects):
    return pickle.loads(pickle.dumps(objects))


@pytest.mark.parametrize(
    ("clone", "names"),
    [
        (copy.deepcopy, "optimizer clip"),
        (copy.deepcopy, "clip optimizer"),
        (copy.deepcopy, "handle clip optimizer"),
        (copy.deepcopy, "optimizer clip handle"),
        (via_pickle, "optimizer clip handle"),
    ],
)
def test_a_copy_of_a_run_is_clipped_by_its_own_clipper(clone, names):
    step, optimizer, clip, handle = lone(clipcore.autoclip(0))
    step(2)
    run = {"optimizer": optimizer, "clip": clip, "handle": handle}
    twin = clone({name: run[name] for name in names.split()})
    (weight,) = twin["optimizer"].param_groups[0]["params"]
    weight.grad = torch.tensor([8.0])
    twin["optimizer"].step()
    assert (weight.item(), twin["clip"].metrics()["steps"]) == (-4, 2)
    assert (step(1).item(), clip.metrics()["steps"]) == (-3, 2)
    twin["clip"].attach(twin["optimizer"]).remove()  # A program may expect no attachment.
    weight.grad = torch.tensor([8.0])
    twin["optimizer"].step()
    assert weight == -12


def test_an_optimizer_copied_alone_is_a_plain_one_and_a_removed_handle_frees_it():
    step, optimizer, clip, handle = lone(clipcore.clip_norm(1))
    twin = copy.deepcopy(optimizer)
    (weight,) = twin.param_groups[0]["params"]
    weight.grad = torch.tensor([8.0])
    twin.step()
    assert (weight.item(), clip.metrics()["steps"], step(0).item()) == (-8, 0, 0)
    handle.remove()
    assert set(vars(optimizer)) == set(vars(torch.optim.SGD([weight])))


@pytest.mark.parametrize("named", [False, True])
def test_layers_that_are_thawed_start_fresh_and_the_others_keep_their_history(named):
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(1)) for name in ("body", "head")})
    per_tensor = clipcore.autoclip(0, scope="tensor")
    rule = clipcore.partition({"body": per_tensor}, per_tensor) if named else per_tensor
    optimizer = torch.optim.SGD([model["head"]], 1)
    clipcore_torch.Clipper(rule).attach(optimizer, model if named else None)
    for grad in (1.0, 4.0, 8.0):
        if grad == 4:
            optimizer.add_param_group({"params": [model["body"]]})
        for param in model.values():
            param.grad = torch.tensor([grad])
        optimizer.step()
    assert (model["body"].item(), model["head"].item()) == (-8, -3)


@pytest.mark.parametrize("nonfinite_step", [0, 2])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("cleared_by", ["step", "hook"])
@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_a_step_that_clears_gradients_keeps_no_nonfinite_ones(
    cleared_by, set_to_none, nonfinite_step
):
    class Clears(torch.optim.SGD):
        def step(self):
            super().step()
            self.zero_grad(set_to_none)

    weight = torch.zeros(1, requires_grad=True)
    optimizer = (Clears if cleared_by == "step" else torch.optim.SGD)([weight], 1.0)
    if cleared_by == "hook":
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad(set_to_none))
    clipcore_torch.no_op().attach(optimizer)
    for step in range(4):
        (weight * (math.nan if step == nonfinite_step else 1)).backward()
        optimizer.step()
    assert weight.item() == -3
