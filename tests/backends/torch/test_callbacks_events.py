"""A monitor's events in PyTorch: `on_event`, and what the trainers' callbacks log."""

import copy
import csv
import math

import pytest
import torch

import clipcore
import clipcore_torch
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_transformers
from torch_training import RULE, batches, by_hand
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def lines(caplog):
    found = [record.getMessage() for record in caplog.records if record.name == "clipcore"]
    caplog.clear()
    return [line.split(":")[1].strip() for line in found]


def peaks(norms, every):
    starts = range(0, len(norms), every)
    found = [max(norms[start : start + every]) for start in starts]
    return [pytest.approx((norm, norms.index(norm) + 1), rel=1e-4) for norm in found]


def test_on_event_is_called_once_an_event_before_the_weights_change():
    weight, seen = torch.nn.Parameter(torch.zeros(1)), []
    optimizer = torch.optim.SGD([("w", weight)], 1)
    clip = clipcore_torch.monitor(clipcore.no_op(nonfinite="raise"))
    clip.attach(optimizer, on_event=lambda event: seen.append((event, weight.item())))
    clip, optimizer, copied = copy.deepcopy((clip, optimizer, weight))
    weight = copied
    for grad in (1, 1, 50, 1):
        weight.grad = torch.tensor([float(grad)])
        optimizer.step()
    assert seen == [(clip.events()[0], -2)]
    weight.grad = torch.tensor([math.inf])
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert seen[1:] == [(clip.events()[1], -53)]
    with pytest.raises(ValueError, match="only a monitor"):
        clipcore_torch.spike_guard().attach(optimizer, on_event=print)


def test_hugging_face_logs_the_peak_between_its_logs_with_any_rule(tmp_path):
    callbacks = [for_transformers.ClipCallback(RULE)]
    trainer = hugging_face_trainer(tmp_path, batches(), callbacks, logging_steps=3)
    trainer.train()
    found = [
        (row["clip/peak_norm"], row["clip/peak_step"]) for row in trainer.state.log_history[:-1]
    ]
    assert found == peaks(by_hand(batches())[1], 3)


def test_lightning_logs_the_peak_between_its_logs_with_any_rule(tmp_path):
    lightning_run(tmp_path, batches(), [for_lightning.ClipCallback(RULE)], log_every_n_steps=3)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = [(float(row["clip/peak_norm"]), float(row["clip/peak_step"])) for row in rows]
    assert found == peaks(by_hand(batches())[1], 3)


EVENTS = ["step 4 clipped", "step 6 skipped", "step 8 clipped", "step 12 clipped"]


def test_the_default_callback_writes_a_line_for_each_event_and_none_twice(tmp_path, caplog):
    data = batches(nan_at=[5])
    callback = for_lightning.ClipCallback()
    lightning_run(tmp_path, data, [callback], log_every_n_steps=5)
    assert lines(caplog) == EVENTS
    assert repr(callback) == "ClipCallback(monitor(spike_guard()))"
    hugging_face_trainer(tmp_path, data, [for_transformers.ClipCallback()], logging_steps=5).train()
    assert lines(caplog) == EVENTS

    resumed = for_transformers.ClipCallback()
    hugging_face_trainer(tmp_path, data, [resumed]).train(str(tmp_path / "checkpoint-6"))
    assert lines(caplog) == EVENTS[2:]
    assert [event["step"] for event in resumed.events()] == [4, 6, 8, 12]
    assert resumed.events()[-1]["tensors"][0]["name"].startswith("net.")


@pytest.mark.filterwarnings("ignore:Experiment logs directory")  # Both runs use one folder.
def test_a_lightning_run_that_had_no_monitor_resumes_with_one(tmp_path):
    plain, watched = (
        for_lightning.ClipCallback(clipcore.spike_guard()),
        for_lightning.ClipCallback(),
    )
    _, trainer = lightning_run(tmp_path, batches(3), [plain])
    trainer.save_checkpoint(tmp_path / "three.ckpt")
    lightning_run(tmp_path, batches(4), [watched], resume=tmp_path / "three.ckpt")
    assert (watched.events()[-1]["step"], watched.metrics()["steps"]) == (7, 7)
