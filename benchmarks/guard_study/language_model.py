"""A Llama that learns Python's standard library from scratch, byte by byte."""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import nn

_SYMBOLS = 128
_CONTEXT = 64
_ROWS = 8


class Llama(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3}
        config = LlamaConfig(vocab_size=_SYMBOLS, num_attention_heads=3, **sizes)
        self.model = LlamaForCausalLM(config)

    def forward(self, x):
        return self.model(input_ids=x, use_cache=False).logits


class _Source:
    """About 4 MB, so that a run sees most of it once at most. Every tenth file is held out."""

    def __init__(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.windows = _windows([file for i, file in enumerate(files) if i % 10], 1)
        held_out = _windows(files[::10], 32 * _CONTEXT)
        self.held_out = held_out[:, :-1].long(), held_out[:, 1:].long()

    def batch(self, generator, corrupt):
        rows = self.windows[torch.randint(len(self.windows), (_ROWS,), generator=generator)]
        junk = torch.randint(_SYMBOLS, (3,), generator=generator)
        if corrupt:  # A few random symbols over and over, as in a broken scrape.
            rows = junk.repeat(_ROWS, _CONTEXT)[:, : _CONTEXT + 1]
        return rows[:, :-1].long(), rows[:, 1:].long()


def _windows(files, stride):
    text = b"".join(file.read_bytes() for file in files)
    codes = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return codes[codes < _SYMBOLS].unfold(0, _CONTEXT + 1, stride)


standard_library = functools.cache(_Source)
