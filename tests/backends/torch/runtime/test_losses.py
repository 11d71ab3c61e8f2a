"""Rules that use the loss, and `decide` for engines that measure the norm themselves."""

import json
import math

import jax
import numpy as np
import optax
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import clipcore
import clipcore_jax
import clipcore_torch
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_transformers
from torch_training import adamw, batches, loss_of, make_model
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def stream():
    """Return pairs of a norm and a loss, which falls through 0."""
    rng = np.random.RandomState(0)
    norms = rng.lognormal(0, 0.1, 150) * rng.choice([1, 1.5, 4], 150, p=[0.9, 0.05, 0.05])
    losses = np.linspace(1, -1, 150) + rng.choice([0, 0.3, 3], 150, p=[0.9, 0.05, 0.05])
    return list(zip(norms.tolist(), losses.tolist(), strict=True))


# What SkipStepOptimizer(rolling_interval_length=16, sigma_factor=3) of ai2-olmo-core 3.0.0 skips.
OLMO = {
    "loss": [7, 17, 35, 40, 53, 78, 79, 105, 106, 135, 136],
    "both": [7, 17, 18, 35, 40, 53, 59, 66, 78, 79, 81, 105, 106, 135, 136, 144],
}


def like_olmo(on):
    return clipcore.skip_spikes(3, window=16, warmup_steps=7, on=on)


def by_decide(rule):
    clipper = clipcore.Clipper(rule)
    for norm, loss in stream():
        yield clipper.decide(norm, loss).skip
        saved, clipper = json.dumps(clipper.state_dict()), clipcore.Clipper(rule)
        clipper.load_state_dict(json.loads(saved))


def in_pytorch(rule):
    weight, clip = torch.nn.Parameter(torch.zeros(1)), clipcore_torch.Clipper(rule)
    optimizer = torch.optim.SGD([weight], 1)
    clip.attach(optimizer)
    for step, (norm, loss) in enumerate(stream()):
        weight.grad, before = torch.tensor([norm]), weight.item()
        for offset in (-5, 5) if step % 2 else ():
            clip.observe_loss(torch.tensor(loss + offset))
        optimizer.step(lambda step=step, loss=loss: 99 if step % 2 else loss)
        yield weight.item() == before


def in_optax(rule):
    tx = clipcore_jax.wrap(optax.sgd(1), rule)
    state, update = tx.init(np.zeros(1)), jax.jit(tx.update)
    for norm, loss in stream():
        change, state = update(np.array([norm]), state, value=loss)
        yield change[0] == 0


@pytest.mark.parametrize("run", [by_decide, in_pytorch, in_optax])
@pytest.mark.parametrize("on", OLMO)
def test_skip_spikes_skips_the_steps_that_olmo_skips(run, on):
    assert np.flatnonzero(list(run(like_olmo(on)))).tolist() == OLMO[on]


def test_a_loss_that_is_not_finite_is_skipped_and_not_learned():
    clipper = clipcore.Clipper(clipcore.skip_spikes(on="loss"))
    steps = [(1, 2), (1, math.nan), (1, -math.inf), (math.nan, 3), (0, 0)]
    assert [clipper.decide(*step).skip for step in steps] == [False, True, True, True, False]
    assert clipper.state_dict()["history"] == {"seen": [2], "losses": [2, 0]}


def test_a_rule_that_gets_no_loss_raises_and_names_the_way():
    import clipcore_keras

    rule, weight = clipcore.skip_spikes(on="both"), torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = torch.optim.SGD([weight], 1), torch.ones(1)
    clip, tx = clipcore_torch.Clipper(rule), clipcore_jax.wrap(optax.sgd(1), rule)
    clip.attach(optimizer)
    for call, way in [
        (optimizer.step, "observe_loss"),
        (lambda: tx.update(np.ones(1), tx.init(np.ones(1))), "value=loss"),
        (lambda: clipcore.Clipper(rule).decide(1), r"decide\(norm, loss"),
        (lambda: clipcore.replay(rule, [1]), r"decide\(norm, loss"),
        (lambda: clipcore_keras.GradientTransformer(rule), "on='norm'"),
    ]:
        with pytest.raises(ValueError, match=way):
            call()
    assert (weight.item(), clip.metrics()["steps"]) == (0, 0)


def test_the_callbacks_take_a_rules_text_and_find_the_loss(tmp_path):
    model, expected = make_model(), []
    optimizer = adamw(model)
    for batch in batches():
        optimizer.zero_grad()
        expected.append(loss_of(model, batch))
        expected[-1].backward()
        optimizer.step()

    callbacks = [
        m.ClipCallback("skip_spikes(on='loss')") for m in (for_lightning, for_transformers)
    ]
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    lightning_run(tmp_path, batches(), callbacks[:1], plugins=[scaled])
    hugging_face_trainer(tmp_path, batches(), callbacks[1:]).train()
    for callback in callbacks:
        found = callback.state_dict()["history"]["losses"]
        assert found == pytest.approx([loss.item() for loss in expected], rel=1e-4)
    with pytest.raises(ValueError, match="did you mean step_guard"):
        for_lightning.ClipCallback("step_gard()")


def test_decide_gives_the_scale_and_refuses_rules_that_need_more_than_a_norm():
    rule = clipcore.monitor(clipcore.chain(clipcore.clip_norm(2), clipcore.skip_above(100)))
    clipper = clipcore.Clipper(rule)
    norms = [0, 1.5, torch.tensor(8.0), 500, math.nan]
    assert [*map(clipper.decide, norms)] == [(1, 0), (1, 0), (0.25, 0), (0, 1), (0, 1)]
    assert [event["step"] for event in clipper.events()] == [3, 4, 5]
    assert clipcore.Clipper(clipcore.no_op(nonfinite="keep")).decide(math.nan) == (1, False)
    for rule, norm, cause in [
        (clipcore.agc(), 1, "global norm alone"),
        (clipcore.zclip(scope="tensor"), 1, "global norm alone"),
        (clipcore.zclip(nonfinite="zero"), 1, "no scale"),
        (clipcore.zclip(), -1, "negative"),
    ]:
        with pytest.raises(ValueError, match=cause):
            clipcore.Clipper(rule).decide(norm)
