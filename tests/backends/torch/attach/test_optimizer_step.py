"""A step is never cut in two, and leaves nothing behind."""

import gc
import multiprocessing
import pkgutil
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import clipcore
import clipcore_torch
from interrupts import interrupted_at
from sweeps import sampled


@pytest.fixture
def _without_the_collector():
    gc.disable()
    yield
    gc.enable()


def attached(rule, optimizers=1, rate=10.0):
    weights = [nn.Parameter(torch.ones(4)) for _ in range(2)]
    parts = [weights] if optimizers == 1 else [[weight] for weight in weights]
    stepping = [torch.optim.SGD(part, rate) for part in parts]
    clip = clipcore_torch.Clipper(rule)
    clip.attach(stepping)
    return weights, stepping, clip


def step(weights, optimizers, size=1.0):
    for weight in weights:
        weight.grad = torch.full([4], size)
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.usefixtures("_without_the_collector")
@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize(
    "rule",
    [clipcore.monitor(clipcore.step_guard()), clipcore.agc(), clipcore.skip_above(0.1)],
    ids=str,
)
def test_no_rule_keeps_a_gradient_or_a_copy_of_a_weight(rule, optimizers):
    weights, stepping, _ = attached(rule, optimizers)

    def tensors_of_a_weights_size():
        return sum(type(each) is torch.Tensor and each.shape == (4,) for each in gc.get_objects(0))

    step(weights, stepping)
    before = tensors_of_a_weights_size()
    step(weights, stepping)
    grads = [weakref.ref(weight.grad) for weight in weights]
    assert tensors_of_a_weights_size() == before
    for optimizer in stepping:
        optimizer.zero_grad()
    assert [grad() for grad in grads] == [None, None]


@pytest.mark.usefixtures("_without_the_collector")
@pytest.mark.parametrize(("optimizers", "smallest_batch"), [(1, 2**20), (1, 1), (2, 2**20)])
def test_a_ctrl_c_anywhere_leaves_a_bounded_update_and_a_working_clipper(
    optimizers, smallest_batch, monkeypatch
):
    monkeypatch.setattr("clipcore_torch._attach._bounding._SMALLEST_BATCH", smallest_batch)
    rule = clipcore.chain(clipcore.clip_norm(1), clipcore.clip_update(0.02))

    def entries_of_a_step(place):
        weights, stepping, clip = attached(rule, optimizers)
        step(weights, stepping)
        entries = interrupted_at(place, lambda: step(weights, stepping))
        assert all(weight.min() > 0.98**2 - 1e-6 for weight in weights), place
        assert torch.is_grad_enabled(), place
        before = [weight.detach().clone() for weight in weights]
        with torch.enable_grad():
            (weights[0] * 2).sum().backward()  # A loop goes on with a new backward pass.
        step(weights, stepping, 500.0)
        assert weights[0].grad.norm() == pytest.approx(0.5**0.5), place
        torch.testing.assert_close(weights, [0.98 * old for old in before], msg=str(place))
        clip.load_state_dict(clip.state_dict())
        return entries

    places = entries_of_a_step(None)
    assert places > 100
    with pytest.MonkeyPatch.context() as patch:
        # An interrupt between two optimizers' steps rightly looks like new gradients.
        patch.setattr("clipcore_torch._attach._attachment.warn", lambda _: None)
        # The variants differ from the first in few places, so CI takes a third of theirs.
        is_variant = (optimizers, smallest_batch) != (1, 2**20)
        for place in range(0, places, sampled(1, 3) if is_variant else 1):
            entries_of_a_step(place)


@pytest.mark.parametrize(
    ("rule", "writer"),
    [
        (clipcore.autoclip(), "clipcore_torch._runtime.overwrite"),
        (clipcore.spike_guard(), "clipcore._engine._scalar_step.ScalarOutcome.write"),
    ],
)
def test_a_reader_in_another_thread_waits_for_a_write_and_does_not_repeat_it(
    rule, writer, monkeypatch
):
    weights, stepping, clip = attached(clipcore.monitor(rule, window=4))
    step(weights, stepping)
    write, writers, saved = pkgutil.resolve_name(writer), [], []
    reader = threading.Thread(target=lambda: saved.append(clip.state_dict()))

    def write_with_a_reader_arriving(*arguments):
        writers.append(threading.current_thread())
        if len(writers) == 1:
            reader.start()
            reader.join(0.2)
        write(*arguments)

    monkeypatch.setattr(writer, write_with_a_reader_arriving)
    step(weights, stepping)
    reader.join()
    assert writers == [threading.current_thread()]
    assert saved == [clip.state_dict()]


@pytest.mark.parametrize("how", ["reset", "load"])
def test_an_open_round_does_not_reach_a_new_state(how):
    weights, stepping, clip = attached(clipcore.step_guard(), optimizers=2)
    fresh = clip.state_dict()
    step(weights, stepping[:1])
    clip.reset() if how == "reset" else clip.load_state_dict(fresh)
    step(weights, stepping)
    assert (clip.metrics()["steps"], clip.metrics()["bounded_steps"]) == (1, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:os.fork")  # JAX warns of any fork once a test has loaded it.
def test_a_forked_child_clips_small_tensors_as_pytorch_does():
    params = [torch.ones(4096, requires_grad=True) for _ in range(64)]
    for param in params:
        param.grad = torch.ones(4096)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        clipcore_torch.clip_grad_norm_(params, 2.0)
        options = {"target": clipcore_torch.clip_grad_norm_, "args": (params, 1.0)}
        child = multiprocessing.get_context("fork").Process(**options)
        child.start()
        child.join(30)
        code = child.exitcode
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert code == 0
