"""What a field's name says, and which of several norms is read."""

import pytest

from clipcore._logs import LogError
from sample_logs import NORMS, RUN, RUN_NORMS, RUN_STEPS, WITH_STEPS, format_run, read, rows


@pytest.mark.parametrize(
    "name",
    ["loss", "param_norm", "params norm", "Weight Norm", "layer norm", "max_grad_norm",
     "clipped_grad_norm", "grad_norm_loss", "update_norm"],
)  # fmt: skip
def test_another_quantity_is_never_taken(name):
    texts = [f"step,{name}\n" + rows("@S,@N"), rows(f"step @S | {name}: @N")]
    for text in [*texts, f"{name}\n" + rows("@N"), rows(f'{{"{name}": @N}}')]:
        with pytest.raises(LogError, match=f"no column of gradient norms.*{name}.*--column"):
            read(text)


def test_a_download_of_another_tag_is_not_taken():
    text = WITH_STEPS["tensorboard csv"]
    assert read(text, name="run-low_loss-tag-train_grad_norm.csv").norms.tolist() == NORMS
    with pytest.raises(LogError, match="--column Value"):
        read(text, name="run-a-tag-train_loss.csv")
    assert read(text, "Value", "run-a-tag-train_loss.csv").norms.tolist() == NORMS


@pytest.mark.parametrize("name", ["time_s", "timesteps", "clip/peak_step", "max_steps"])
def test_a_number_that_counts_no_steps_is_not_taken_for_them(name):
    log = read(format_run(RUN, f"{name}: @I grad_norm: @N"))
    assert (log.norms.tolist(), log.steps) == (RUN_NORMS, None)


@pytest.mark.parametrize(
    ("winner", "others"),
    [
        ("grad-norm", ["grad-norm vs samples"]),
        ("grad-norm/grad-norm", ["grad-norm/grad-norm vs tokens"]),
        ("grad_norm", ["grad_norm_T", "grad_norm/encoder", "grad_norm_ema", "avg_grad_norm"]),
        ("grad/norm", ["grad/mean_norm", "grad/max"]),
        ("grad_norm_step", ["grad_norm_epoch"]),
        ("train/grad_norm", ["eval/grad_norm"]),
        ("optim/total_grad_norm", ["optim/grad/head.norm"]),
        ("learning/raw_grad_norm", ["learning/grad_norm", "learning/param_norm"]),
        ("grad_norm_unclipped", ["grad_norm"]),
        ("clip/norm", ["clip/clipped_norm", "clip/limit", "clip/0/norm", "clip_2/norm"]),
        ("clip/norm", ["clip/peak_norm", "clip/peak_step", "clip/update_ratio", "clip/steps"]),
        ("train/clip/norm", ["train/grad_norm", "train/clip/vision/norm", "clip_norm"]),
        ("run - clip/norm", ["run - clip/norm__MIN", "run - clip/norm__MAX"]),
    ],
)
def test_the_column_of_each_steps_raw_norm_wins(winner, others):
    cells = [(winner, "@N"), *((name, "7@J") for name in others), ("step", "@S")]
    for order in (cells, cells[::-1]):
        header, row = (",".join(part) for part in zip(*order, strict=True))
        text = f"{header}\n{format_run(RUN, row)}"
        log = read(text)
        assert (log.column, log.norms.tolist(), log.steps.tolist()) == (
            winner,
            RUN_NORMS,
            RUN_STEPS,
        )
        assert read(text, others[0]).norms[0] == 71


@pytest.mark.parametrize(
    "names",
    [
        "grad_norm_D,grad_norm_T",
        "grad_norm,critic_grad_norm",
        "gnorm,train_gnorm",
        "grad_norm,grad_norm_1",
        "a - clip/norm,b - clip/norm",
    ],
)
def test_equally_likely_columns_are_refused(names):
    with pytest.raises(LogError, match=r"several columns fit.*--column"):
        read(f"step,{names}\n" + format_run(RUN, "@S,@N,2"))


def test_a_total_printed_now_and_then_does_not_beat_the_column_of_each_step():
    with pytest.raises(LogError, match="several columns fit"):
        read(format_run(RUN, "step @S grad_norm @N", "Total grad norm: 3.3"))
