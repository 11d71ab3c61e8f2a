"""A full fine-tune of MiniLM: from which page of Python's reference is a stretch of text?"""

import functools
from pydoc_data.topics import topics

import torch
from torch import nn

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PAGES = 12
_TOKENS = 16


class Classifier(nn.Module):
    def __init__(self):
        from transformers import AutoModel, logging

        super().__init__()
        logging.disable_progress_bar()
        self.body = AutoModel.from_pretrained(_MODEL, add_pooling_layer=False)
        # Rows for tokens that the text lacks would take half of each step.
        table = self.body.get_input_embeddings().weight
        table.data = table.data[topics_of_sentences().used]
        self.head = nn.Linear(self.body.config.hidden_size, _PAGES)

    def forward(self, x):
        return self.head(self.body(input_ids=x).last_hidden_state.mean(1))


class _Topics:
    def __init__(self):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(_MODEL)
        # The longest pages are chapters, which contain the others.
        pages = sorted(set(topics.values()), key=lambda text: (-len(text), text))[4 : 4 + _PAGES]
        codes = [torch.tensor(tokenizer(page, verbose=False).input_ids) for page in pages]
        rows = [page.unfold(0, _TOKENS, _TOKENS)[:120] for page in codes]
        self.used, x = torch.cat(rows).unique(return_inverse=True)
        y = torch.cat([torch.full((len(own),), page) for page, own in enumerate(rows)])
        is_held = torch.arange(len(y)) % 4 == 0
        self.held_out = x[is_held], y[is_held]
        self.x = x[~is_held]
        self.y = y[~is_held]

    def batch(self, generator, corrupt):
        rows = torch.randint(len(self.y), (16,), generator=generator)
        # Corrupt: every row has one label, as from a shard whose labels were lost.
        return self.x[rows], self.y[rows] * (not corrupt)


topics_of_sentences = functools.cache(_Topics)
