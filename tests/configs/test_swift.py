import json
import re

import pytest
from safetensors.torch import load_file

from clipcore._cli._main import main
from configs import common
from configs.harming import STEPS

COMMAND = re.search(r"^swift sft .*", common.PAGE, re.M)[0]
HARM_PLUGIN = """
from swift.callbacks import callbacks_map
from configs.harm_in_trainer import Harm

callbacks_map["harm"] = lambda args, trainer: Harm()
"""


@pytest.fixture
def config(tmp_path):
    common.save_tiny_model(tmp_path / "model")
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c a b c"}]
    (tmp_path / "data.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 400)
    return {
        **common.from_the_page("ms-swift"),
        "model": str(tmp_path / "model"),
        "model_type": "llama",
        "template": "default",
        "check_model": False,  # It would ask the hub.
        "use_hf": True,
        "dataset": "data.jsonl",
        "output_dir": "run",
        "add_version": False,
        "torch_dtype": "float32",
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": 0,
        "learning_rate": 1e-3,
        "max_steps": STEPS,
        "save_steps": STEPS - 5,
        "logging_steps": 1,
        "report_to": "none",
    }


def test_the_plugins_guard_skips_rolls_back_and_resumes(config, tmp_path, capsys):
    (tmp_path / "harm.py").write_text(HARM_PLUGIN)
    config["callbacks"].append("harm")
    config["tuner_type"] = "full"
    common.run(f"{COMMAND} harm.py", tmp_path, {**config, "max_steps": STEPS - 5})
    resumed = {**config, "resume_from_checkpoint": f"run/checkpoint-{STEPS - 5}"}
    common.run(f"{COMMAND} harm.py", tmp_path, resumed)
    last = tmp_path / f"run/checkpoint-{STEPS}"
    common.assert_was_guarded(*common.trainer_state(last), load_file(last / "model.safetensors"))
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "skipped" in capsys.readouterr().out


def test_flags_alone_guard_a_lora_run(config, tmp_path):
    del config["ENV"], config["callbacks"]
    common.run(f"{COMMAND} --callbacks clipcore_guard", tmp_path, {**config, "max_steps": 3})
    saved, row = common.trainer_state(tmp_path / "run/checkpoint-3")
    assert all("lora_" in name for name in saved["clipper"]["history"]["labels"])
    assert row["guard/grad_norm"] == pytest.approx(row["grad_norm"])


def test_a_wrong_setting_stops_the_run(config, tmp_path):
    del config["ENV"]
    printed = common.run(COMMAND, tmp_path, config, fails=True, CLIPCORE_GUARD="{rule: zclip(")
    assert "CLIPCORE_GUARD is not valid YAML" in printed
