import json

import pytest
from axolotl.integrations.base import BasePlugin
from safetensors.torch import load_file

from clipcore._cli._main import main
from configs import common
from configs.harm_in_trainer import Harm
from configs.harming import STEPS

COMMAND = "axolotl train config.yaml --launcher python"


class HarmPlugin(BasePlugin):
    def add_callbacks_post_trainer(self, cfg, trainer):
        return [Harm()]


@pytest.fixture
def config(tmp_path):
    common.save_tiny_model(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(f"{json.dumps({'text': 'a b c a b c'})}\n" * 400)
    return {
        **common.from_the_page("axolotl"),
        "base_model": str(tmp_path / "model"),
        "datasets": [{"path": "data.jsonl", "ds_type": "json", "type": "completion"}],
        "dataset_num_proc": 1,
        "output_dir": "run",
        "sequence_len": 16,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "optimizer": "adamw_torch",
        "max_steps": STEPS,
        "save_steps": STEPS - 5,
        "logging_steps": 1,
        "bf16": False,
    }


def test_the_plugins_guard_skips_rolls_back_and_resumes(config, tmp_path, capsys):
    config["plugins"].append("configs.test_axolotl.HarmPlugin")
    common.run(COMMAND, tmp_path, {**config, "max_steps": STEPS - 5})
    common.run(COMMAND, tmp_path, {**config, "auto_resume_from_checkpoints": True})
    last = tmp_path / f"run/checkpoint-{STEPS}"
    common.assert_was_guarded(*common.trainer_state(last), load_file(last / "model.safetensors"))
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "skipped" in capsys.readouterr().out


def test_the_plugin_alone_guards_a_lora_run(config, tmp_path):
    del config["clipcore_guard"]
    lora = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
    lora |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # They need a GPU.
    common.run(COMMAND, tmp_path, {**config, **lora, "max_steps": 3})
    saved, row = common.trainer_state(tmp_path / "run/checkpoint-3")
    assert all("lora_" in name for name in saved["clipper"]["history"]["labels"])
    assert row["guard/grad_norm"] == pytest.approx(row["grad_norm"])


def test_a_wrong_setting_stops_the_run(config, tmp_path):
    config["clipcore_guard"] = {"rules": "zclip()"}
    printed = common.run(COMMAND, tmp_path, config, fails=True)
    assert "in the config's clipcore_guard: unknown key 'rules'" in printed
