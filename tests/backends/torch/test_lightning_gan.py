import csv
import json
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch.lightning import ClipCallback
from torch_training import RULE, adamw, batches, make_model

DATA = batches()


def make_pair():
    return nn.ModuleDict({"critic": make_model(), "generator": nn.Linear(5, 4)})


def losses(pair):
    def critic(batch):
        fake = pair.critic(pair.generator(batch).detach())
        return (pair.critic(batch[:, :4]) - 1).square().mean() + fake.square().mean()

    return critic, lambda batch: (pair.critic(pair.generator(batch)) - 1).square().mean()


def by_hand(clipped=(0, 1)):
    pair, norms, values = make_pair(), [[], []], [[], []]
    optimizers = [adamw(net) for net in pair.values()]
    for batch in DATA:
        for i, (loss_of, net) in enumerate(zip(losses(pair), pair.values(), strict=True)):
            optimizers[i].zero_grad()
            (loss := loss_of(batch)).backward()
            values[i].append(loss.item())
            norms[i].append(torch.cat([p.grad.flatten() for p in net.parameters()]).norm().item())
            if i in clipped:
                nn.utils.clip_grad_norm_(net.parameters(), np.percentile(norms[i], 30))
            optimizers[i].step()
    return pair.state_dict(), norms, values


def fit(folder, callbacks, data=DATA, resume=None, package=lightning.pytorch):
    class Gan(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.pair, self.automatic_optimization = make_pair(), False

        def training_step(self, batch):
            for optimizer, loss_of in zip(self.optimizers(), losses(self.pair), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss_of(batch))
                optimizer.step()

        def configure_optimizers(self):
            return [adamw(net) for net in self.pair.values()]

    trainer = package.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        max_epochs=2 if resume else 1,
        logger=package.loggers.CSVLogger(folder, version=0),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Gan()
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=resume)
    return model.pair.state_dict(), trainer


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_each_optimizer_has_a_history_and_logs(tmp_path, package):
    callback, (expected, norms, _) = ClipCallback(RULE), by_hand()
    assert_close(fit(tmp_path, [callback], package=package)[0], expected)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for i in (0, 1):
        saved = callback.state_dict()[f"optimizer_{i}"]["history"]["norms"]
        logged = [float(row[f"clip/optimizer_{i}/norm"]) for row in rows]
        assert_close([*saved, logged], [norms[i]] * 2, rtol=1e-4, atol=0)
        assert callback.metrics()[f"optimizer_{i}/steps"] == 12


def test_only_some_optimizers_are_clipped_or_each_by_its_own_rule(tmp_path):
    callbacks = [ClipCallback(RULE, optimizers=1), ClipCallback("no_op()", optimizers=[0])]
    weights, trainer = fit(tmp_path, callbacks)
    expected, norms, _ = by_hand(clipped=[1])
    assert_close(weights, expected)
    logged = [trainer.callback_metrics[name].item() for name in ("clip_2/norm", "clip/norm")]
    assert logged == pytest.approx([norms[0][-1], norms[1][-1]], rel=1e-4)
    assert ClipCallback(RULE, optimizers=0).state_key != callbacks[0].state_key


@pytest.mark.filterwarnings("ignore:a gradient holds")
def test_a_checkpoint_holds_every_history(tmp_path):
    straight, resumed = (ClipCallback(clipcore.monitor(RULE)) for _ in range(2))
    data = batches(nan_at=[3])
    expected, _ = fit(tmp_path / "a", [straight], data)
    _, trainer = fit(tmp_path / "b", [ClipCallback(clipcore.monitor(RULE))], data[:6])
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    weights, _ = fit(tmp_path / "c", [resumed], data[6:], tmp_path / "half.ckpt")
    assert_close(weights, expected, rtol=0, atol=0)
    assert json.dumps(resumed.state_dict()) == json.dumps(straight.state_dict())
    assert (4, 1) in [(event["step"], event["optimizer"]) for event in resumed.events()]


def test_each_optimizer_is_judged_by_its_own_loss(tmp_path):
    callback = ClipCallback(clipcore.skip_spikes(on="loss", warmup_steps=20))
    fit(tmp_path, [callback])
    for i, expected in enumerate(by_hand(clipped=())[2]):
        seen = callback.state_dict()[f"optimizer_{i}"]["history"]["losses"]
        assert seen == pytest.approx(expected, rel=1e-5)


def test_invalid_positions_and_other_histories_are_errors(tmp_path):
    for given in ([], -1, "0", [0.5], True):
        with pytest.raises(ValueError, match="positions from 0"):
            ClipCallback(optimizers=given)
    with pytest.raises(ValueError, match=r"at \[2\], but there are 2"):
        fit(tmp_path / "a", [ClipCallback(optimizers=2)])
    fit(tmp_path / "b", [both := ClipCallback(RULE)], DATA[:2])
    saved = both.state_dict()
    with pytest.raises(clipcore.StateError, match=r"at \[0, 1\]"):
        ClipCallback(RULE, optimizers=1).load_state_dict(saved)
    with pytest.raises(clipcore.StateError):
        both.load_state_dict({"optimizer_0": ClipCallback(RULE).state_dict(), "optimizer_1": {}})
    assert both.state_dict() == saved
    (single := ClipCallback(RULE)).load_state_dict(saved["optimizer_0"])
    with pytest.raises(clipcore.StateError, match=r"at \[0\]"):
        fit(tmp_path / "c", [single])


@pytest.mark.filterwarnings("ignore:the run has nearly stopped learning")
def test_every_optimizers_clipper_has_the_given_ones_settings(tmp_path):
    clipper = clipcore_torch.Clipper(clipcore.skip_above(1e-9))
    clipper.max_skipped_steps = None
    callback = ClipCallback(clipper)
    fit(tmp_path, [callback], batches(101))
    assert callback.metrics()["optimizer_1/skipped_steps"] == 101


@pytest.mark.sweep
def test_the_callback_needs_only_pytorch_lightning(tmp_path):
    script = """
import json, sys
sys.modules["lightning"] = None
import pytorch_lightning as pl, torch
from clipcore_torch.lightning import ClipCallback

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return self.weight * batch
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
callback = ClipCallback("clip_norm(2)")
trainer = pl.Trainer(accelerator="cpu", callbacks=callback, max_epochs=1, **options)
trainer.fit(model := Model(), [1.0, 30.0])
open(sys.argv[1], "w").write(json.dumps(model.weight.item()))
"""
    subprocess.run([sys.executable, "-c", script, result := Path(tmp_path, "weight")], check=True)
    assert json.loads(result.read_text()) == -3
