import math

import jax.numpy as jnp
import pytest
import torch

import clipcore
from recipes import page


def test_every_section_with_code_has_its_tests():
    tested = [
        "torchtitan",
        "OLMo-core",
        "Megatron",
        "TRL with PEFT",
        "stable-baselines3",
        "Equinox",
    ]
    assert list(page.sections()) == tested


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build",
    [
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor([x], dtype=torch.bfloat16),
        lambda x: jnp.array([x], jnp.bfloat16),
        lambda x: jnp.bfloat16.dtype.type(x),
    ],
)
def test_decide_takes_what_engines_pass(build):
    rule = clipcore.chain(clipcore.skip_spikes(on="loss"), clipcore.clip_norm(2))
    clipper = clipcore.Clipper(rule)
    assert clipper.decide(build(8.0), build(3.0)) == (0.25, False)
    assert clipper.decide(build(8.0), build(math.inf)) == (0, True)
