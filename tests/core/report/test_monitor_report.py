"""The report on the checkpoints of real runs, which have two spikes and a NaN."""

import itertools
import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import clipcore
import clipcore_torch
from clipcore._cli._main import main
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_transformers
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")

ROOT = Path(__file__).parents[3]
STEPS, POISONED, DISTURBED, NAN = 30, 13, 17, 24


def batches():
    data = torch.randn(STEPS, 4, 5, generator=torch.Generator().manual_seed(0))
    data[POISONED - 1, :, -1] *= 100
    data[NAN - 1, 0, 0] = math.nan
    return data


def disturb(net):
    steps = (micro_batch // 2 + 1 for micro_batch in itertools.count())
    net[0].weight.register_hook(lambda grad: grad * (1000 if next(steps) == DISTURBED else 1))
    return net


def with_hugging_face(folder):
    callbacks = [for_transformers.ClipCallback()]
    trainer = hugging_face_trainer(folder, batches(), callbacks, logging_steps=10, save_steps=15)
    disturb(trainer.model.net)
    trainer.train()


class UsersSettings:
    """A class that the process which reads the checkpoint cannot import."""


def with_lightning(folder):
    import lightning

    class AddsSettings(lightning.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["hyper_parameters"] = {"settings": UsersSettings(), "data": Path("data")}

    def build(net):
        return torch.optim.AdamW(disturb(net).parameters(), 0.05)

    callbacks = [for_lightning.ClipCallback(), AddsSettings()]
    _, trainer = lightning_run(folder, batches(), callbacks, build, log_every_n_steps=10)
    trainer.save_checkpoint(folder / "lightning_logs/version_0/checkpoints/last.ckpt")


@pytest.mark.parametrize("train", [with_hugging_face, with_lightning])
def test_two_spikes_and_a_nan_are_reported_without_torch(train, tmp_path, capsys):
    train(tmp_path)
    code = "import sys; sys.modules['torch'] = None; from clipcore._cli._main import main; main()"
    command = [sys.executable, "-c", code, "report", tmp_path, "--json"]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    (summary,) = json.loads(output)["monitors"]
    nonfinite, disturbed, poisoned = summary["events"][:3]
    assert (nonfinite["step"], nonfinite["action"], nonfinite["norm"]) == (NAN, "skipped", "nan")
    assert (poisoned["step"], poisoned["action"]) == (POISONED, "clipped")
    assert disturbed["step"] == DISTURBED
    assert [tensor["name"] for tensor in disturbed["tensors"]] == ["net.0.weight"]
    assert (summary["layers"][0]["name"], summary["layers"][0]["worst_step"]) == (
        "net.0",
        DISTURBED,
    )

    capsys.readouterr()
    assert main(["replay", str(tmp_path), "--rule", "20", "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["count"], replayed["nonfinite"]) == (STEPS, 1)
    assert replayed["rules"][0]["clipped_at"]["step"] == [POISONED, DISTURBED]


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_reading_a_file_of_torch_save_runs_no_code(options, tmp_path, capsys):
    class CreatesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    model, clip = torch.nn.Linear(2, 1), clipcore_torch.monitor(clipcore.no_op())
    for size in (1.0, 1.0, 50.0):
        model.weight.grad = torch.full((1, 2), size)
        clip(model)
    saved = {"model": model, "extra": CreatesAFile(), "clip": clip.state_dict()}
    torch.save(saved, tmp_path / "run.pt", **options)
    assert main(["report", str(tmp_path / "run.pt")]) == 0
    assert re.search(r"3 +let through .* weight \(50x\)", capsys.readouterr().out)
    assert not (tmp_path / "created").exists()
    torch.load(tmp_path / "run.pt", weights_only=False)["extra"].close()
    assert (tmp_path / "created").exists()


def test_the_example_saves_the_batches_and_the_manual_shows_its_report(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/save_spiking_batch.py"), run_name="__main__")
    saved = {path.stem: torch.load(path) for path in Path("spikes").glob("*.pt")}
    assert sorted(saved) == ["step-120", "step-190", "step-250"]
    assert saved["step-120"]["y"].std() > 5
    assert saved["step-190"]["x"][:, 3].mean() > 5
    assert saved["step-250"]["y"].isnan().any()
    capsys.readouterr()
    assert main(["report", "spikes/state.json"]) == 0
    (shown,) = re.findall(
        r"^```text\n(.*?)^```", (ROOT / "docs/report.md").read_text(), re.M | re.S
    )
    # The last digits depend on the CPU.
    assert mask_decimals(capsys.readouterr().out) == mask_decimals(shown)


def mask_decimals(text):
    return re.sub(r"\d+\.\d+|\d+(?= times)", "#", text).split()
