"""Runs a trainer's own command on the YAML of docs/trainers.md, and checks what it saved."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from configs.harming import HARMED_AFTER, NAN_AT, STEPS

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs/trainers.md").read_text()
OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1")
WORDS = ["end", "a", "b", "c"]


def from_the_page(heading):
    return yaml.safe_load(re.search(rf"^### {heading}\n+```yaml\n(.*?)^```", PAGE, re.M | re.S)[1])


def run(command, folder, config, fails=False, **variables):
    """A shell command, in a folder that has `config` as config.yaml. Returns what it printed."""
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    env = {
        **os.environ,
        **OFFLINE,
        "OMP_NUM_THREADS": "1",  # On a tiny model, more threads only wait for each other.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path[1:]]),
        "HF_HOME": str(folder / "cache"),
        "MODELSCOPE_CACHE": str(folder / "cache"),
        **variables,
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, shell=True, cwd=folder, env=env, timeout=600, **streams)
    assert bool(done.returncode) == fails, done.stdout[-6000:]
    return done.stdout


def save_tiny_model(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"], "end")
    PreTrainedTokenizerFast(tokenizer_object=words, **tokens).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": len(WORDS)}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id"], 0)
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **ids)
    LlamaForCausalLM(config).save_pretrained(folder)


def trainer_state(checkpoint):
    """The guard's state, and the last row of the log."""
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    rows = [row for row in state["log_history"] if "guard/rollbacks" in row]
    return state["stateful_callbacks"]["clipcore/guard"], rows[-1]


def assert_was_guarded(saved, row, weights):
    """By the rule and with the recovery that the page sets."""
    assert saved["guard"] == "monitor(chain(spike_guard(), clip_update(ratio=0.01, adaptive=True)))"
    events = saved["clipper"]["history"]["events"]
    skipped = [s for s, a in zip(events["step"], events["action"], strict=True) if a == "skipped"]
    assert skipped[:2] == [NAN_AT, HARMED_AFTER + 1]
    assert saved["clipper"]["metrics"]["steps"] == STEPS
    # The default would have taken its snapshots at 0 and 20.
    events = map(json.loads, saved["recovery"]["events"])
    assert [event["to_step"] for event in events if event.get("action") == "rolled_back"] == [10]
    assert row["guard/rollbacks"] == 1
    assert all(tensor.isfinite().all() for tensor in weights.values())
