import csv
import math
import pickle

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch.lightning import ClipCallback
from torch_training import RULE, adamw, batches, by_hand
from trainer_runs import lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def fused(model):
    return torch.optim.AdamW(model.parameters(), 0.05, fused=True)


@pytest.mark.parametrize(("build", "scaled"), [(adamw, False), (adamw, True), (fused, True)])
def test_the_callback_equals_a_hand_written_loop_and_survives_a_nan(tmp_path, build, scaled):
    data, clipper = batches(nan_at=[5]), clipcore_torch.Clipper(RULE)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if scaled else []
    model, _ = lightning_run(tmp_path, data, [ClipCallback(clipper)], build, plugins=plugins)
    weights, norms = by_hand(data, build)
    assert_close(list(model.parameters()), weights)
    assert not torch.allclose(weights[0], by_hand(data, build, clip=False)[0][0], atol=1e-3)
    assert_close(clipper.state_dict()["history"]["norms"], [norms], rtol=1e-4, atol=0)
    assert scaler.get_scale() == (512 if scaled else 1024)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        logged = [float(row["clip/norm"]) for row in csv.DictReader(file)]
    assert_close(logged[:5] + logged[6:], norms, rtol=1e-4, atol=0)


def test_no_op_equals_no_callback(tmp_path):
    plain, _ = lightning_run(tmp_path / "a", batches(), [])
    measured, _ = lightning_run(tmp_path / "b", batches(), [ClipCallback(clipcore.no_op())])
    assert_close(measured.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_two_callbacks_resume_from_the_trainers_checkpoint(tmp_path):
    def callbacks():
        per_tensor = clipcore.spike_guard(scope="tensor", exclude="net.2")
        return [ClipCallback(per_tensor), pickle.loads(pickle.dumps(ClipCallback(RULE)))]

    data, straight, resumed = batches(), callbacks(), callbacks()
    expected, trainer = lightning_run(tmp_path / "a", data, straight)
    assert {"clip/norm", "clip_2/limit"} <= set(trainer.logged_metrics)
    lightning_run(tmp_path / "b", data[:6], callbacks())[1].save_checkpoint(tmp_path / "half")
    model, _ = lightning_run(tmp_path / "c", data[6:], resumed, resume=tmp_path / "half")
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [c.state_dict() for c in resumed] == [c.state_dict() for c in straight]


def test_the_key_of_saved_checkpoints_stays():
    assert ClipCallback(RULE).state_key == "clipcore('Percentile', 'global', 2.0)"


def test_skip_spikes_works_in_the_callback(tmp_path):
    callback, data = ClipCallback(clipcore.skip_spikes(warmup_steps=3)), batches(4)
    model, _ = lightning_run(tmp_path, data, [callback])
    assert_close(list(model.parameters()), by_hand(data[:3], clip=False)[0])
    assert callback.metrics()["skipped_steps"] == 1


def test_the_trainers_own_clipping_causes_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="gradient_clip_val=0.5"):
        lightning_run(tmp_path, batches(1), [ClipCallback(RULE)], gradient_clip_val=0.5)


def test_callback_metrics_are_current_on_batches_that_are_not_logged(tmp_path):
    class Reader(Callback):
        def on_train_batch_start(self, trainer, *_):
            seen.append(float(trainer.callback_metrics.get("clip/norm", 0)))

    seen, options = [], {"log_every_n_steps": 5, "accumulate_grad_batches": 1}
    clipper = clipcore_torch.Clipper(RULE)
    lightning_run(tmp_path, batches(4), [ClipCallback(clipper), Reader()], **options)
    (norms,) = clipper.state_dict()["history"]["norms"]
    assert seen[1:] == pytest.approx(norms[:-1])
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        assert [float(row["clip/norm"]) for row in csv.DictReader(file)] == [seen[5]]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_batch_start"])
def test_an_optimizer_that_is_replaced_during_fit_is_clipped_too(tmp_path, hook):
    def replace(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.strategy.setup_optimizers(trainer)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05)

    data, callback = batches(nan_at=[3]), ClipCallback(RULE)
    callbacks = [callback, type("Replace", (Callback,), {hook: replace})()]
    model, _ = lightning_run(tmp_path, data, callbacks, sgd)
    assert_close(list(model.parameters()), by_hand(data, sgd)[0])
    assert (callback.metrics()["steps"], callback.metrics()["skipped_steps"]) == (12, 1)


def test_a_combinations_metrics_are_logged(tmp_path):
    rule = clipcore.partition({"net.0": clipcore.clip_norm(0.5)}, clipcore.skip_above(1e9))
    _, trainer = lightning_run(tmp_path, batches(2), [ClipCallback(rule)])
    assert trainer.logged_metrics["clip/net.0/limit"] == 0.5


def test_a_skipped_batch_leaves_batch_norm_as_it_was():
    class Normalised(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            return self.layers(batch).square().mean()

    batches = torch.tensor([[1.0, 3.0], [math.nan, 0.0], [3.0, 5.0]])[..., None]
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=[ClipCallback()], **options)
    with pytest.warns(UserWarning, match="a gradient holds"):
        trainer.fit(model := Normalised(), torch.utils.data.DataLoader(batches, batch_size=None))
    assert model.layers[0].running_mean.item() == pytest.approx(0.9 * 0.1 * 2 + 0.1 * 4)
    assert model.layers[0].num_batches_tracked == 2
