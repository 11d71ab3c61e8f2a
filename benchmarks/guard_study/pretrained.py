"""Full fine-tunes of three pretrained models, on data that comes with Python and scikit-learn."""

import functools
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

from study import data

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_DECODER = "distilbert/distilgpt2"
_VISION = "facebook/dinov2-small"
_PAGES = 12
_TOKENS = 16
_CONTEXT = 32
_PIXELS = 42


def _load(kind, name, **options):
    import transformers

    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, **options)


def _keep_tokens(model, used):
    """Rows for tokens that the text lacks would take half of each step."""
    table = model.get_input_embeddings().weight
    table.data = table.data[used]


def _pages():
    """The longest pages of Python's reference are chapters, which contain the others."""
    return sorted(set(topics.values()), key=lambda text: (-len(text), text))[4 : 4 + _PAGES]


class Classifier(nn.Module):
    """MiniLM, which tells from which page of Python's reference some words are."""

    def __init__(self):
        super().__init__()
        self.body = _load("AutoModel", _ENCODER, add_pooling_layer=False)
        _keep_tokens(self.body, topics_of_sentences().used)
        self.head = nn.Linear(self.body.config.hidden_size, _PAGES)

    def forward(self, x):
        return self.head(self.body(input_ids=x).last_hidden_state.mean(1))


class _Topics:
    def __init__(self):
        tokenizer = _load("AutoTokenizer", _ENCODER)
        codes = [torch.tensor(tokenizer(page, verbose=False).input_ids) for page in _pages()]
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


class Writer(nn.Module):
    """DistilGPT2, which learns to continue those pages."""

    def __init__(self):
        super().__init__()
        self.body = _load("AutoModelForCausalLM", _DECODER)
        _keep_tokens(self.body, running_text().used)
        self.body.config.vocab_size = len(running_text().used)

    def forward(self, x):
        return self.body(input_ids=x, use_cache=False).logits


class _RunningText:
    def __init__(self):
        text = " ".join(" ".join(_pages()).split())
        codes = torch.tensor(_load("AutoTokenizer", _DECODER)(text, verbose=False).input_ids)
        self.used, codes = codes.unique(return_inverse=True)
        rows = codes.unfold(0, _CONTEXT + 1, _CONTEXT + 1)
        is_held = torch.arange(len(rows)) % 24 == 0
        self.held_out = rows[is_held, :-1], rows[is_held, 1:]
        self.rows = rows[~is_held]

    def batch(self, generator, corrupt):
        rows = self.rows[torch.randint(len(self.rows), (4,), generator=generator)]
        return rows[:, :-1], rows[:, 1:]


class DigitReader(nn.Module):
    """DINOv2, a vision transformer, which learns to read handwritten digits."""

    def __init__(self):
        super().__init__()
        self.body = _load("AutoModel", _VISION)
        self.head = nn.Linear(self.body.config.hidden_size, 10)

    def forward(self, x):
        pixels = functional.interpolate(4 * x - 2, _PIXELS, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.body(pixel_values=pixels).pooler_output)


class _FewDigits:
    def __init__(self):
        self._digits = data.digits()
        self.held_out = [each[:200] for each in self._digits.held_out]

    def batch(self, generator, corrupt):
        return [each[:12] for each in self._digits.batch(generator, corrupt)]


topics_of_sentences = functools.cache(_Topics)
running_text = functools.cache(_RunningText)
few_digits = functools.cache(_FewDigits)
