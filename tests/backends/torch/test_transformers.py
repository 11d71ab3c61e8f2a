import copy
import json

import accelerate
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch.transformers import ClipCallback
from torch_training import RULE, adamw, batches, by_hand, loss_of, make_model, timm_optim
from trainer_runs import WithLoss, hugging_face_trainer

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def trained(*arguments, resume=None, **options):
    trainer = hugging_face_trainer(*arguments, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_the_callback_equals_a_hand_written_loop_and_survives_a_nan(tmp_path):
    data, clipper = batches(nan_at=[5]), clipcore_torch.Clipper(RULE)
    trainer = trained(tmp_path, data, [ClipCallback(clipper)], report_to=["tensorboard"])
    weights, norms = by_hand(data)
    assert_close(list(trainer.model.parameters()), weights)
    assert_close(clipper.state_dict()["history"]["norms"], [norms], rtol=1e-4, atol=0)
    assert trainer.state.log_history[-2]["clip/skipped_steps"] == 1
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert [event.value for event in events.Scalars("train/clip/steps")] == list(range(1, 13))


@pytest.mark.sweep
def test_no_op_equals_no_callback_and_clipping_does_not(tmp_path):
    plain, measured, clipped = (
        trained(tmp_path, batches(), callbacks).model.net[0].weight
        for callbacks in ([], [ClipCallback(clipcore.no_op())], [ClipCallback(RULE)])
    )
    assert torch.equal(plain, measured)
    assert not torch.allclose(plain, clipped, atol=1e-3)


@pytest.mark.parametrize("restore", [False, True])
def test_two_callbacks_resume_from_the_trainers_checkpoint(tmp_path, restore):
    def callbacks():
        per_tensor = clipcore.spike_guard(scope="tensor", exclude="net.2")
        return [ClipCallback(per_tensor), ClipCallback(RULE)]

    straight, resumed, half = callbacks(), callbacks(), tmp_path / "a/checkpoint-6"
    expected = trained(tmp_path / "a", batches(), straight)
    saved = json.loads((half / "trainer_state.json").read_text())["stateful_callbacks"]
    assert saved["clipcore/clip"]["metrics"]["steps"] == 6
    assert saved["clipcore/clip_2"]["criterion"] == "Percentile"
    flag = {"restore_callback_states_from_checkpoint": restore}
    trainer = trained(tmp_path / "b", batches(), resumed, resume=str(half), **flag)
    assert_close(trainer.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert [c.state_dict() for c in resumed] == [c.state_dict() for c in straight]


@pytest.mark.sweep
def test_the_callback_can_join_a_run_that_began_without_it(tmp_path):
    trained(tmp_path, batches(), [])
    callback = ClipCallback(clipcore.skip_spikes(warmup_steps=2))
    trained(tmp_path, batches(), [callback], resume=str(tmp_path / "checkpoint-6"))
    assert callback.metrics()["steps"] == 6


def test_the_trainers_own_clipping_causes_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="max_grad_norm=1.0"):
        trained(tmp_path, batches(1), [ClipCallback(RULE)], max_grad_norm=1.0)


def test_a_plain_accelerate_loop_is_clipped(tmp_path):
    def run(data, resume=False):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, clip = make_model(), clipcore_torch.Clipper(RULE)
        model, optimizer = accelerator.prepare(model, adamw(model))
        clip.attach(optimizer, model)
        accelerator.register_for_checkpointing(clip)
        if resume:
            accelerator.load_state(tmp_path)
        for batch in data.reshape(-1, 2, 5):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model, clip

    accelerate.state.GradientState._reset_state()  # A global that earlier Trainers leave behind.
    data = batches(nan_at=[8])
    run(data[:6])
    model, clip = run(data[6:], resume=True)
    assert_close(list(model.parameters()), by_hand(data)[0])
    assert clip.metrics()["steps"] == 12


@pytest.mark.sweep
def test_each_run_of_model_init_starts_over_and_the_same_model_goes_on(tmp_path):
    callback = ClipCallback(RULE)
    trainer = trained(tmp_path, batches(4), [callback])
    first = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    assert callback.metrics()["steps"] == 8
    trainer.model_init = lambda: WithLoss()
    trainer.train()
    assert callback.metrics()["steps"] == 4
    assert_close(trainer.model.state_dict(), first, rtol=0, atol=0)


def test_the_trainers_state_is_strict_json(tmp_path):
    trained(tmp_path, batches(6, nan_at=[2]), [ClipCallback(clipcore.spike_guard())])
    text = (tmp_path / "checkpoint-6/trainer_state.json").read_text()
    ours = [
        {k: v for k, v in row.items() if "clip/" in k} for row in json.loads(text)["log_history"]
    ]
    json.dumps(ours, allow_nan=False)
    assert ["clip/limit" in row for row in ours[:2]] == [False, True]
    assert ours[2]["clip/nonfinite_steps"] == 1


def test_lookahead_is_clipped_although_it_runs_no_hooks(tmp_path):
    def build(model):
        return timm_optim().Lookahead(adamw(model), k=4)

    data = batches(nan_at=[3])
    trainer = hugging_face_trainer(tmp_path, data, [ClipCallback(RULE)], save_strategy="no")
    trainer.optimizer = build(trainer.model)
    trainer.train()
    assert_close(list(trainer.model.parameters()), by_hand(data, build)[0])


def test_accelerate_with_a_grad_scaler_still_skips_the_whole_step():
    accelerator, model = accelerate.Accelerator(cpu=True), make_model()
    accelerator.scaler = torch.amp.GradScaler("cpu")  # accelerate makes none on a CPU.
    inner, steps = adamw(model), []
    optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, scaler=accelerator.scaler)
    clipcore_torch.skip_above(40).attach(optimizer)
    inner.register_step_post_hook(lambda *_: steps.append(True))
    optimizer.gradient_state._set_sync_gradients(True)
    for batch in batches(5):
        optimizer.zero_grad()
        accelerator.scaler.scale(loss_of(model, batch)).backward()
        optimizer.step()
    assert len(steps) == 4


def test_remove_gives_accelerate_its_own_step_back():
    accelerate.Accelerator(cpu=True)
    inner = adamw(make_model())
    optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, scaler=torch.amp.GradScaler("cpu"))
    before = dict(vars(optimizer))
    clipcore_torch.skip_above(40).attach(optimizer).remove()
    assert vars(optimizer) == before
    assert "step" not in vars(inner)
