"""`GuardCallback` in Lightning's and Hugging Face's trainers."""

import csv
import json
import math
import pickle

import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file

import clipcore
from clipcore._cli._main import main
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_hugging_face
from guarded import rollbacks_of, rows
from trainer_harms import HarmInHuggingFace, HarmInLightning
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")
DATA = torch.stack([rows(step, 4) for step in range(44)])
OFTEN = clipcore.Recovery(every=10)
HARMED_AFTER = 25
COUNTS = ["clipped_steps", "bounded_steps", "skipped_steps", "rollbacks"]
LOGGED = {f"guard/{name}" for name in [*COUNTS, "grad_norm", "peak_grad_norm", "rate_factor"]}


def is_harmed(state):
    return not next(v for k, v in state.items() if k.endswith("2.weight")).abs().max() < 10


class SavesEachBatch(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.harmed = folder, []

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(path := self.folder / "last.ckpt")
        self.harmed.append(is_harmed(torch.load(path, weights_only=False)["state_dict"]))


@pytest.mark.parametrize(("value", "precision"), [(1e6, "32"), (math.nan, "bf16-mixed")])
@pytest.mark.filterwarnings("ignore:Experiment logs directory")  # Both runs use one folder.
def test_lightning_rolls_back_logs_it_and_saves_no_corrupt_weights(
    value, precision, tmp_path, capsys
):
    guard, saver = for_lightning.GuardCallback(recover=OFTEN), SavesEachBatch(tmp_path)

    lightning_run(
        tmp_path, DATA, [guard, HarmInLightning(value, HARMED_AFTER), saver], precision=precision
    )
    (event,) = rollbacks_of(guard)
    assert event["to_step"] == 10
    assert saver.harmed == [False] * 2 * len(DATA)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert ({key for key in last if "/" in key}, last["guard/rollbacks"]) == (LOGGED, "1.0")

    resumed = pickle.loads(pickle.dumps(for_lightning.GuardCallback()))
    lightning_run(tmp_path, DATA[:2], [resumed], resume=tmp_path / "last.ckpt")
    assert rollbacks_of(resumed) == [event]
    assert resumed.metrics()["steps"] > len(DATA)
    assert main(["report", str(tmp_path / "last.ckpt")]) == 0
    assert "Steps    44" in capsys.readouterr().out


def test_with_several_optimizers_lightning_says_that_it_cannot_roll_back(tmp_path):
    class Two(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.layers = torch.nn.ModuleList(torch.nn.Linear(5, 1) for _ in range(2))

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 100) for layer in self.layers]

        def training_step(self, batch):
            for layer, optimizer in zip(self.layers, self.optimizers(), strict=True):
                self.manual_backward(layer(batch).square().mean())
                optimizer.step()

    guard = for_lightning.GuardCallback()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[guard], **options)
    with pytest.warns(UserWarning, match="several optimizers.*recovery is off"):
        trainer.fit(Two(), torch.utils.data.DataLoader(DATA[:3], batch_size=None))
    assert guard.metrics()["optimizer_1/bounded_steps"] == 3
    (other := for_lightning.GuardCallback()).load_state_dict(guard.state_dict())
    assert other.metrics() == guard.metrics()


@pytest.mark.parametrize("value", [1e6, math.nan])
def test_hugging_face_needs_nothing_but_the_callback(value, tmp_path):
    guard, harm = (
        for_hugging_face.GuardCallback(recover=OFTEN),
        HarmInHuggingFace(value, HARMED_AFTER),
    )
    options = {"max_grad_norm": 1.0, "save_steps": 1}
    trainer = hugging_face_trainer(tmp_path, DATA, [harm, guard], **options)
    trainer.train()
    (event,) = rollbacks_of(guard)
    assert event["to_step"] == 10
    for step in range(1, len(DATA) + 1):
        assert not is_harmed(load_file(tmp_path / f"checkpoint-{step}/model.safetensors")), step
    history = trainer.state.log_history
    assert {key for key in history[0] if "/" in key} == LOGGED
    if not transformers.__version__.startswith("4."):  # That logs a norm only if it clips.
        assert history[1]["guard/grad_norm"] == pytest.approx(history[1]["grad_norm"])
    assert history[1]["guard/grad_norm"] > 2
    assert trainer.args.max_grad_norm == 1

    resumed = for_hugging_face.GuardCallback()
    hugging_face_trainer(tmp_path, DATA, [resumed]).train(str(tmp_path / "checkpoint-42"))
    assert (rollbacks_of(resumed), resumed.metrics()["steps"]) == ([event], len(DATA))
    json.dumps(resumed.state_dict(), allow_nan=False)
    assert pickle.loads(pickle.dumps(guard)).state_dict() == guard.state_dict()
