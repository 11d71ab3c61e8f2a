import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

import clipcore
import clipcore_torch
from recipes import page, scripted

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds NaN")

WORDS = ["end", "a", "b", "c"]


class Script(TrainerCallback):
    """Sets each step's norm, and notes how far plain SGD at a rate of 1 then moves the weights."""

    def __init__(self):
        self.applied, self.moved = [], set()

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.before = {name: param.detach().clone() for name, param in model.named_parameters()}
        trained = [param for param in model.parameters() if param.requires_grad]
        scripted.rescale(trained, scripted.NORMS[state.global_step])

    def on_step_end(self, args, state, control, model, **kwargs):
        changes = {name: param - self.before[name] for name, param in model.named_parameters()}
        self.applied.append(scripted.flat(changes.values()).norm().item())
        self.moved |= {name.split(".")[-3] for name, change in changes.items() if change.any()}


def train(folder, rule, steps, resume=None):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": len(WORDS)}
    trainer = page.run("TRL with PEFT").lora_trainer(
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)),
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end"),
        Dataset.from_dict({"text": ["a b c a ", "c c b "] * 16}),
        rule,
        output_dir=folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    trainer.add_callback(script := Script())
    trainer.train(resume_from_checkpoint=resume)
    return script, [row for row in trainer.state.log_history if "loss" in row]


def test_the_recipe_clips_skips_and_resumes_with_its_history(tmp_path):
    first, _ = train(tmp_path, repr(scripted.RULE), scripted.SAVED_AFTER)
    resumed, log = train(tmp_path, repr(scripted.RULE), len(scripted.NORMS), resume=True)
    scripted.assert_applied(first.applied + resumed.applied, scripted.APPLIED)
    assert first.moved == {"lora_A", "lora_B"}
    assert (log[-1]["clip/steps"], log[-1]["clip/skipped_steps"]) == (7, 2)


def test_a_pattern_names_one_matrix_of_each_adapter(tmp_path):
    # The second matrices start at 0, so at first only they have a gradient.
    for pattern, expected in [("*.lora_A", 1), ("*.lora_B", 0.25)]:
        script, _ = train(tmp_path, clipcore.partition({pattern: clipcore.clip_norm(0.25)}), 1)
        scripted.assert_applied(script.applied, [expected])


def test_a_rule_on_the_loss_sees_the_loss_that_trl_logs(tmp_path):
    clipper = clipcore_torch.skip_spikes(on="loss")
    _, log = train(tmp_path, clipper, 2)
    seen = clipper.state_dict()["history"]["losses"]
    assert seen == pytest.approx([row["loss"] for row in log], rel=1e-4)
