"""Logs in the formats that trainers write, and that people and spreadsheets save."""

import gzip
import math
import re

import numpy as np
import pytest

from clipcore._logs import LogError
from sample_logs import (
    CSV,
    HEADER,
    JSON_LINES,
    NORMS,
    STATE,
    STEPS,
    WITH_STEPS,
    WITHOUT_STEPS,
    read,
    rows,
)

SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", WITH_STEPS | WITHOUT_STEPS)
def test_every_format_gives_the_same_norms(form):
    for save in SAVED.values():
        log = read(save((WITH_STEPS | WITHOUT_STEPS)[form]))
        assert log.norms.tolist() == NORMS
        if form in WITH_STEPS:
            assert (log.steps.tolist(), log.spacing) == (STEPS, 10)
        else:
            assert log.steps is None


@pytest.mark.parametrize("form", ["csv", "json lines", "megatron", "trainer console", "wandb"])
def test_letter_case_does_not_matter(form):
    assert read((WITH_STEPS | WITHOUT_STEPS)[form].upper()).norms.tolist() == NORMS


@pytest.mark.parametrize("template", ["@N", "step @S norm: @N", '{"grad_norm": @N}'])
def test_non_finite_norms_keep_their_place(template):
    log = read(rows(template, ["NaN", "1e-3", "Infinity", 2]))
    np.testing.assert_array_equal(log.norms, [math.nan, 0.001, math.inf, 2])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (WITH_STEPS["resumed"], "4 earlier norms are left out"),
        (WITH_STEPS["newest first"], "sorted"),
        (WITH_STEPS["cut json"], "cut short"),
        (WITH_STEPS["cut row"], "no whole norm"),
        (WITH_STEPS["tensorboard csv"], "does not name"),
        (rows("step @S norm @N") + "step 50 SPIKE norm 99\n", "not read: 'SPIKE norm'"),
        ("grad_norm: 1.0\n" + rows("step @S grad_norm @N"), "first at line 1"),
    ],
)
def test_a_note_says_what_is_left_out_or_assumed(text, note):
    assert note in " ".join(read(text).notes)


REFUSED = {
    "is empty": " \n",
    "found no gradient norms": "hello\n",
    "holds no numbers": HEADER + "1,3.5,\n",
    "line 6: 'oops' under 'grad_norm' is not a number": CSV + "50,1,oops\n",
    "line 2: '1.2k' under 'norm' is not a number": "norm: 1\nnorm: 1.2k\n",
    "line 2: '-1' under 'norm' is negative": "norm: 1\nnorm: -1\n",
    "'1,234' under 'norm' is ambiguous": "norm: 1,234\nnorm: 2,345\n",
    "'1.234' under 'norm' is ambiguous": "norm: 0,5\nnorm: 1.234\n",
    "or a step and a norm": "1,5\n2,7\n3,4\n",
    "line 2 has 5 cells, but the header has 3": CSV.replace(".", ","),
    "'Mean' is no step": CSV + "Mean,3.5,3.75\n",
    "line 6 is not valid CSV": CSV + '50,"1,2\n60,1,2\n',
    "line 5 is not valid JSON": JSON_LINES + '{"_st\n' + JSON_LINES,
    "5 is not valid JSON": JSON_LINES + '{"grad_norm": 1,}\n',
    "JSON is cut short": STATE[:-60],
    "start over at line 6": CSV + rows("@S,1,7"),
    "several runs, ranks or tensors": rows("step @S norm @N\nstep @S norm 7"),
    "'grad_norm', 'grad_norm (2)'": "grad_norm,grad_norm\n1,2\n",
    "nested more than 50": "[" * 200_000,
    "more than 50 levels": '{"a":' * 60 + "1" + "}" * 60,
    "levels deep": '{"grad_norm": 1, "a":' + "[0," * 60 + "0" + "]" * 60 + "}",
    "compressed": gzip.compress(CSV.encode()),
    "spreadsheet": b"PK\x03\x04",
    "binary": bytes(range(256)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(LogError, match=re.escape(cause)):
        read(REFUSED[cause])


def test_steps_per_norm_is_the_mean_distance_in_a_random_sample():
    log = read(HEADER + rows("@S,3.5,@N", steps=[10, 20, 30, 160]))
    assert (log.spacing, log.steps_per_norm()) == (10, 50)
