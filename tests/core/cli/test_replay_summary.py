"""The figures and notes of `clipcore replay`."""

import math

import numpy as np
import pytest

from clipcore._cli._main import main
from command_line import replay_json, write_log


def test_the_json_has_each_rules_figures():
    summary = replay_json("--rule", "clip_norm(1.5)")
    read = [summary[key] for key in ("column", "count", "step_spacing", "nonfinite")]
    assert read == ["grad_norm", 10, 20, 1]
    assert summary["worst_spike"]["ratio"] == 16
    assert summary["rules"] == [
        {
            "rule": "clip_norm(1.5)",
            "clipped_steps": 3,
            "clipped_share": 0.3,
            "skipped_spikes": 0,
            "longest_run": 2,
            "worst_spike": {"ratio": 3, "index": 6, "step": 120, "norm": 8, "clipped_norm": 1.5},
            "clipped_at": {"index": [6, 7, 9], "step": [120, 140, 180], "epoch": None},
            "skipped_at": {"index": [], "step": [], "epoch": None},
        }
    ]
    for caveat in ("only one step in 20", "cannot show how training", "before clipping"):
        assert caveat in " ".join(summary["notes"])


def test_a_spike_is_measured_against_the_fifty_norms_before_it():
    norms = np.random.default_rng(0).lognormal(size=10_200)
    norms[10_100] = 1e4
    write_log(norms)
    spike = replay_json("--rule", "no_op")["rules"][0]["worst_spike"]
    assert spike["ratio"] == pytest.approx(1e4 / np.median(norms[10_050:10_100]))


def test_a_chain_counts_clipped_and_skipped_steps_apart(capsys):
    rule = "chain(clip_norm(1.5), skip_above(5))"
    (summary,) = replay_json("--rule", rule, "--plot", "p.svg")["rules"]
    assert (summary["clipped_steps"], summary["skipped_spikes"], summary["longest_run"]) == (
        2,
        1,
        2,
    )
    main(["replay", "log.csv", "--rule", rule])
    assert "2 (20.00%), skipped 1 (10.00%)" in capsys.readouterr().out


def test_the_text_names_the_largest_spikes_and_the_json_all_steps(capsys):
    norms = np.ones(100)
    norms[5::10] = [9, 2, 8, 7, 3, 6, 5, 4, 50, 10]
    write_log(norms)
    rule = "chain(clip_norm(1.5), skip_above(20))"
    main(["replay", "log.csv", "--rule", rule, "--rule", "no_op"])
    text = " ".join(capsys.readouterr().out.split())
    named = "100, 500, 700, 900, 1100, 1300, 1500, 1900"
    assert f"{rule} clipped step {named} and 1 smaller" in text
    assert f"{rule} skipped step 1700 - " in text
    (summary,) = replay_json("--rule", rule)["rules"]
    assert summary["clipped_at"]["index"] == [5, 15, 25, 35, 45, 55, 65, 75, 95]
    assert summary["skipped_at"] == {"index": [85], "step": [1700], "epoch": None}


@pytest.mark.parametrize(
    ("text", "name", "listed"),
    [
        ("[1][5/9] norm 1\n[2][5/9] norm 1\n[3][2/9] norm 4\n", "epoch 3 step 2", [[2], [2], [3]]),
        ("1\n1\n4\n", "norm no. 3", [[2], None, None]),
    ],
)
def test_steps_are_named_as_the_log_counts_them(log, capsys, text, name, listed):
    log.write_text(text)
    main(["replay", "log.csv", "--rule", "2"])
    assert f"\n2 clipped {name}\n" in capsys.readouterr().out
    assert list(replay_json("--rule", "2")["rules"][0]["clipped_at"].values()) == listed


@pytest.mark.parametrize(
    ("norms", "note"),
    [([1.0] * 9 + [0.5], "after clipping"), ([math.nan] * 100, "training raises"), ([0], "of 0")],
)
def test_a_poor_log_gets_a_note(norms, note):
    write_log(norms)
    assert note in " ".join(replay_json("--rule", "zclip()", "--plot", "p.svg")["notes"])
