"""The trainers' callbacks and `clipcore run` on a real card, in mixed precision. See target.py."""

import json
import math
import subprocess
import sys

import pytest
import torch

import clipcore
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_hugging_face
from device.target import only_on_a_card
from guarded import rollbacks_of, rows
from trainer_harms import HarmInHuggingFace, HarmInLightning
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = [only_on_a_card, pytest.mark.filterwarnings("ignore:a gradient holds")]
DATA = torch.stack([rows(step, 4) for step in range(60)])
OFTEN = clipcore.Recovery(every=10)
SCRIPT = """
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True)
scaler = torch.amp.GradScaler()
for step, x in enumerate(torch.randn(300, 16, 4).cuda()):
    if step == 50:
        model.weight.data[0, 0] = torch.nan
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = (model(x) - x[:, :1]).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(loss.item())
"""


def check_rescue(guard, model):
    assert len(rollbacks_of(guard)) == 1
    assert all(param.isfinite().all() for param in model.parameters())
    json.dumps(guard.state_dict(), allow_nan=False)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_lightning_rolls_back(precision, tmp_path):
    guard = for_lightning.GuardCallback(recover=OFTEN)
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    model, _ = lightning_run(tmp_path, DATA, [guard, HarmInLightning(math.nan, 40)], **options)
    check_rescue(guard, model)


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_hugging_face_rolls_back_and_resumes(options, tmp_path):
    def trainer(*callbacks):
        return hugging_face_trainer(tmp_path, DATA, [*callbacks], use_cpu=False, **options)

    guard, resumed = (for_hugging_face.GuardCallback(recover=OFTEN) for _ in range(2))
    (first := trainer(HarmInHuggingFace(math.nan, 40), guard)).train()
    assert next(first.model.parameters()).is_cuda
    check_rescue(guard, first.model)
    trainer(resumed).train(str(tmp_path / "checkpoint-54"))
    assert rollbacks_of(resumed) == rollbacks_of(guard)


def test_clipcore_run_rescues_a_script_with_a_loss_scaler(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "clipcore", "run", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.01
