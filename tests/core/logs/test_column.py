"""Choosing the column, and parsing its numbers."""

import pytest

from clipcore._logs import LogError
from sample_logs import NORMS, RUN, RUN_NORMS, format_run, read, rows


@pytest.mark.parametrize(
    ("text", "norms"),
    [
        ("grad_norm\n0,5\n1,234\n", [0.5, 1.234]),
        ("grad_norm\n0.5\n1,234\n1,234.5\n", [0.5, 1234, 1234.5]),
        ("step;grad_norm\n1;1,234\n2;2,345\n", [1.234, 2.345]),
        ("step;grad_norm\n1;1.234,5\n2;1 234,5\n", [1234.5, 1234.5]),
    ],
)
def test_the_rest_of_the_log_decides_what_a_comma_means(text, norms):
    assert read(text).norms.tolist() == norms


def test_a_last_number_without_a_line_end_is_judged_by_its_digits():
    whole = "norm: 0.28\n" * 12
    assert len(read(whole + "norm: 0.31").norms) == 13
    cut = read(whole + "norm: 0.3")
    assert len(cut.norms) == 12
    assert "cut short" in cut.notes[0]
    unsure = read("norm: 0.5\nnorm: 0.28\nnorm: 0.3")
    assert len(unsure.norms) == 3
    assert "may be cut short" in unsure.notes[0]


def test_the_column_option_chooses_among_several():
    text = "step,G/grad_norm,D/grad_norm,size\n" + rows("@S,1,2,@N")
    with pytest.raises(LogError, match=r"'G/grad_norm', 'D/grad_norm'.*--column"):
        read(text)
    assert read(text, "d/GRAD_NORM").norms.tolist() == [2] * 4
    assert read(text, "size").norms.tolist() == NORMS
    with pytest.raises(LogError, match=r"no numbers under 'other'.*'size'"):
        read(text, "other")


def test_a_stray_step_is_not_taken_for_that_of_the_next_norm():
    log = read(format_run(RUN, "{'grad_norm': @N}", "Saved at step @S"))
    assert (log.norms.tolist(), log.steps, log.notes) == (RUN_NORMS, None, [])
    for settings in ("", "total_steps: 120\n"):
        log = read(settings + format_run(RUN, "grad_norm: @N\nstep @S done"))
        assert (log.norms.tolist(), log.steps) == (RUN_NORMS, None)


def test_a_long_logs_losses_and_learning_rates_are_sampled_evenly():
    log = read("step,lr,loss,grad_norm\n" + "".join(f"{i},{i},{i},1\n" for i in range(5000)))
    for indices, values in (log.learning_rates, log.losses):
        assert indices.tolist() == values.tolist() == list(range(1, 5000, 2))


def test_a_norm_whose_name_ends_like_a_step_counter_is_a_named_norm():
    log = read("step,grad_2.0_norm_total_step\n" + rows("@S,@N"))
    assert (log.norms.tolist(), log.notes) == (NORMS, [])
