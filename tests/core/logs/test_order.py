"""Resumes, and steps that a log rounds."""

import pytest

from clipcore._logs import LogError
from sample_logs import RULER, read

ROUNDINGS = {
    "1K": lambda step: f"step:{step if step < 1000 else f'{step / 1000:.0f}K'} grdn:@N",
    "1.2k": lambda step: f"step {step / 1000:.1f}k | norm @N",
    "1.11e+04": lambda step: f"{RULER}\n| grad_norm | @N |\n| step | {step:<8.3g} |",
}


def rounded(style, steps, norms):
    pairs = zip(steps, norms, strict=True)
    return "".join(ROUNDINGS[style](step).replace("@N", str(norm)) + "\n" for step, norm in pairs)


@pytest.mark.parametrize(
    ("style", "steps"),
    [
        ("1K", range(200, 9000, 200)),
        ("1K", range(250, 9000, 250)),
        ("1K", range(20_100, 26_000, 100)),
        ("1.2k", range(25, 1500, 25)),
        ("1.11e+04", range(9_800, 10_500, 10)),
    ],
)
def test_rounded_steps_are_worked_out_and_show_a_resume(style, steps):
    steps, norms = list(steps), [1 + i / 64 for i in range(len(steps))]
    whole = rounded(style, steps, norms)
    crashed = rounded(style, steps[:30], norms[:12] + [99.0] * 18)
    for text in (whole, crashed + rounded(style, steps[12:], norms[12:])):
        log = read(text)
        assert (log.steps.tolist(), log.norms.tolist()) == (steps, norms)
        assert "worked out" in log.notes[0]


def test_the_epoch_shows_a_resume_within_one_rounded_step():
    steps = [*range(200, 2401, 200), *range(2200, 5000, 200)]
    rows = [ROUNDINGS["1K"](step) + f" epch:{step / 4000:.2f}\n" for step in steps]
    log = read("".join(row.replace("@N", str(i)) for i, row in enumerate(rows)))
    assert log.norms.tolist() == [*range(10), *range(12, 26)]


def test_rounded_steps_with_no_even_spacing_are_called_approximate():
    steps = [500, 510, 1000, 1100, 2000, 3000, 4000, 2200, 3000]
    log = read(rounded("1K", steps, range(1, 10)))
    assert log.norms.tolist() == [1, 2, 3, 4, 5, 8, 9]
    assert "approximate" in log.notes[0]


def test_rounded_steps_do_not_hide_a_second_run_or_rank():
    steps = list(range(200, 3000, 200))
    for mixed in (steps * 2, sorted(steps * 2)):
        with pytest.raises(LogError, match="several runs"):
            read(rounded("1K", mixed, range(1, 29)))


def test_a_resume_that_logs_at_other_steps_is_recognized():
    def text(*steps):
        return "".join(f"t_env: {step} grad_norm: {step / 8}\n" for step in steps)

    first = (10, 21, 30, 42, 50, 61)
    assert read(text(*first, 33, 44, 53, 64)).steps.tolist() == [10, 21, 30, 33, 44, 53, 64]
    assert read(text(10, 30, 20, 40)).steps.tolist() == [10, 20, 30, 40]
    with pytest.raises(LogError, match="start over at line 7"):
        read(text(*first, 11, 20, 32, 41))
