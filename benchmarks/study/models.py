"""The networks. Each maps a batch of inputs to logits."""

import torch
from torch import nn

from study.data import CONTEXT, PRETRAINED, SYMBOLS, vocabulary

_FASTEST = {"attn_implementation": "eager"}  # For short contexts on a CPU.


class Transformer(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, width)
        self.position = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, x):
        hidden = self.embed(x) + self.position
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden)


class Recurrent(nn.Module):
    def __init__(self, width=96, kind=nn.RNN):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 32)
        self.rnn = kind(32, width, batch_first=True)
        self.head = nn.Linear(width, SYMBOLS)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


def convolutional():
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10))


class ZeroInitialised(nn.Module):
    """A residual network on the last four characters. Its head and each branch start at zero."""

    def __init__(self, width=96):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, width // 4)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), _zeros(width))
            for _ in range(2)
        )
        self.head = _zeros(width, SYMBOLS)

    def forward(self, x):
        hidden = self.embed(nn.functional.pad(x, (3, 0)).unfold(1, 4, 1)).flatten(2)
        for branch in self.branches:
            hidden = hidden + branch(hidden)
        return self.head(hidden)


def _zeros(inputs, outputs=None):
    layer = nn.Linear(inputs, outputs or inputs)
    for param in layer.parameters():
        nn.init.zeros_(param)
    return layer


class Logits(nn.Module):
    """A model from transformers, which multiplies in bfloat16 as large runs do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(input_ids=x, use_cache=False).logits.float()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=SYMBOLS, num_attention_heads=4, **sizes, **_FASTEST)
    return Logits(LlamaForCausalLM(config))


def pretrained(dtype=torch.float32):
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=dtype, **_FASTEST)
    # Logits for tokens that the text lacks would take half of each step.
    used, table = vocabulary()[0], model.get_input_embeddings().weight
    table.data = table.data[used]
    return Logits(model)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
    return Logits(get_peft_model(pretrained(torch.bfloat16).model, config))
