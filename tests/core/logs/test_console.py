"""Made-up logs in the styles of known trainers, each whole and after a resume."""

import json
import re

import pytest

from clipcore._logs import LogError, read_log

PER_EPOCH, EVERY = 4, 10
RUN = [(step, 1 + step / 1000) for step in range(EVERY, 13 * EVERY, EVERY)]
STEPS, NORMS = (list(column) for column in zip(*RUN, strict=True))
# It ran up to step 70 with other norms, and was resumed from the first epoch's checkpoint.
RESUMED = [*RUN[:4], (50, 7.5), (60, 80.0), (70, 9.5), *RUN[4:]]
RULER = "-" * 30


def written(run, row, summary=""):
    text = ""
    for step, norm in run:
        epoch, place = divmod(step - EVERY, PER_EPOCH * EVERY)
        values = {"@S": step, "@N": norm, "@E": epoch + 1, "@I": place + EVERY, "@J": place + 1}
        ends_epoch = summary and place + EVERY == PER_EPOCH * EVERY
        template = f"{row}\n{summary}\n" if ends_epoch else f"{row}\n"
        text += re.sub("@[A-Z]", lambda found, values=values: str(values[found[0]]), template)
    return text


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, column=None):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        return read_log(str(tmp_path / "log"), column)

    return write_and_read


THROUGH_THE_RUN = {
    "fairseq": (
        "| INFO | train_inner | epoch 00@E:     @I / 43 loss=4.1, num_updates=@S, gnorm=@N, clip=0",
        "| INFO | train | epoch 00@E | loss 4.2 | num_updates @S | gnorm 3.3 | clip 0",
    ),
    "fairseq with hydra": (
        '[train_inner][INFO] - {"epoch": @E, "update": 0.5, "num_updates": "@S", "gnorm": "@N"}',
        '[train][INFO] - {"epoch": @E, "train_num_updates": "@S", "train_gnorm": "3.3"}',
    ),
    "fairseq as json": (
        '{"epoch": @E, "num_updates": "@S", "gnorm": "@N", "clip_norm": 0.1}',
        '{"epoch": @E, "train_num_updates": "@S", "train_gnorm": "3.3"}',
    ),
    "a summary without a step": ("epoch @E step @S grad_norm @N", "epoch @E: grad_norm 3.3"),
    "the same as json": ('{"epoch": @E, "step": @S, "gnorm": @N}', '{"epoch": @E, "gnorm": 3.3}'),
    "a summary with a step": ("step @S gnorm @N", "End of epoch @E, step @S, gnorm 3.3"),
    "mmengine by iteration": ("01/02 - mmengine - INFO - Iter(train) [  @S/900]  grad_norm: @N",),
    "mmcv by iteration": ("INFO - Iter [@S/900]\tlr: 1.0e-04, eta: 1:02:03, grad_norm: @N",),
    "ms-swift": ('{"grad_norm": @N, "epoch": 0.@S, "global_step/max_steps": "@S/294"}',),
    "ms-swift's console": ("{'grad_norm': '@N', 'global_step/max_steps': '@S/294'}",),
    "a step out of a total": ('{"grad_norm": @N, "iteration": "@S / 294"}',),
    "lerobot": ("INFO train.py:20 step:@S smpl:2K ep:@E epch:0.@S loss:0.4 grdn:@N step_s:0.2",),
    "olmo": (
        "n:0\tolmo.train:88\tINFO\t[step=@S/500,epoch=@E]\n"
        "    train/masked=0\n    optim/total_grad_norm=@N\n    train/Perplexity=1,204",
    ),
    "a step above, with chatter": (
        "--> GLOBAL_STEP: @S\n\n | > batch: 32\n | > grad_norm: @N (2)",
    ),
    "pymarl": ("Recent Stats | t_env:   @S | Episode:  7\nepsilon:  0.5\tgrad_norm:   @N",),
    "guided-diffusion": (
        f"{RULER}\n| grad_norm  | @N |\n| param_norm | 205 |\n| step       | @S |\n{RULER}",
        "saving model 0...",
    ),
    "boxes with a prefix": (f"0: {RULER}\n0: | grad_norm | @N |\n0: | step | @S |\n0: {RULER}",),
    "boxes without rulers": ("| step | @S |\n| grad norm | @N |",),
    "a box below its step": (f"Iteration @S\n{RULER}\n| GradNorm | @N |\n| Loss | 2 |\n{RULER}",),
    "stable-baselines3": (
        f"{RULER}\n| time/ |  |\n|    iterations | 1@J |\n|    total_timesteps | @S |\n"
        f"| train/ |  |\n|    clip_range | 0.2 |\n|    grad_norm | @N |\n{RULER}",
    ),
    "stable-baselines3 with updates": (
        f"{RULER}\n| time/ |  |\n|    fps | 3@J |\n"
        f"| train/ |  |\n|    grad_norm | @N |\n|    n_updates | @S |\n{RULER}",
    ),
    "bars that are no box": ("step @S norm @N | saved | ok |",),
    "other bars that are no box": ("| step @S norm @N | saved |",),
    "maxtext": ('{"learning/grad_norm": 1.0, "learning/raw_grad_norm": @N, "step": @S.0}',),
}
WITHIN_EPOCHS = {
    "espnet": (
        "(trainer:7) INFO: @Eepoch:train:@J-@Ibatch: loss=8.0, grad_norm=@N, clip=100.000",
        "(trainer:3) INFO: @Eepoch results: [train] grad_norm=3.3, total_count=@S, [valid] loss=8",
    ),
    "espnet 3": ("@Eepoch:train:@J-@Ibatch: grad_norm=@N", "epoch_summary:@Eepoch: grad_norm=3.3"),
    "old fairseq": (
        "| epoch 00@E  @I / 43 loss=1.2 (1.5), clip=100%, gnorm=@N",
        "| epoch 00@E | train loss 1.4 | clip 100% | gnorm 3.3",
    ),
    "swin": ("INFO Train: [@E/9][@I/43]\teta 0:00:20\tgrad_norm @N (3.3)", "EPOCH @E takes 0:01"),
    "mmengine": (
        "01/02 - mmengine - INFO - Epoch(train)  [@E][  @I/4300]  lr: 1.0e-02  grad_norm: @N",
        "01/02 - mmengine - INFO - Epoch(val) [@E][5/5]  acc: 3",
    ),
    "detr": ("Epoch: [@E]  [ @I/430]  grad_norm: @N (3.3)", "Averaged stats: grad_norm: 2 (3.3)"),
    "timm": ("Train: @E [  @I/430 (  4%)]  Loss: 3.1 (3.2)  Grad norm: @N",),
    "brackets without spaces": ("Epoch[@E/9] Iter[@I/43] batch: 32 grad_norm: @N",),
    "counts out of totals": ('{"epoch": "@E/9", "step": "@I/43", "grad_norm": @N}',),
    "a step above": ("Epoch [@E][@I/43]\n  loss: 2\n  grad_norm: @N",),
}


@pytest.mark.parametrize("style", THROUGH_THE_RUN | WITHIN_EPOCHS)
def test_a_trainers_log_gives_its_steps_norms(read, style):
    for run in (RUN, RESUMED):
        log = read(written(run, *(THROUGH_THE_RUN | WITHIN_EPOCHS)[style]))
        assert (log.norms.tolist(), log.spacing, log.even) == (NORMS, EVERY, True)
        assert ("3 earlier norms are left out" in " ".join(log.notes)) == (run is RESUMED)
        if style in THROUGH_THE_RUN:
            assert log.steps.tolist() == STEPS
        else:
            epochs, steps = log.in_epochs
            assert (epochs.tolist(), steps.tolist()) == (sorted([1, 2, 3] * 4), STEPS[:4] * 3)


def test_summaries_are_left_out_with_a_note_and_read_where_they_are_all(read):
    row, summary = WITHIN_EPOCHS["espnet"]
    assert "left out: 3, first at line 5" in read(written(RUN, row, summary)).notes[0]
    assert read(written(RUN, "", summary)).norms.tolist() == [3.3] * 3


@pytest.mark.parametrize("row", ["epoch @E | step @S | gnorm @N", "Averaged stats: gnorm @N"])
def test_steps_that_read_like_summaries_are_kept(read, row):
    assert read(written(RUN, row) + "step 130 gnorm 2\n").norms.tolist() == [*NORMS, 2]


def test_a_stray_step_is_not_taken_for_that_of_the_next_norm(read):
    log = read(written(RUN, "{'grad_norm': @N}", "Saved at step @S"))
    assert (log.norms.tolist(), log.steps, log.notes) == (NORMS, None, [])
    for settings in ("", "total_steps: 120\n"):
        log = read(settings + written(RUN, "grad_norm: @N\nstep @S done"))
        assert (log.norms.tolist(), log.steps) == (NORMS, None)


@pytest.mark.parametrize("name", ["time_s", "timesteps", "clip/peak_step", "max_steps"])
def test_a_number_that_counts_no_steps_is_not_taken_for_them(read, name):
    log = read(written(RUN, f"{name}: @I grad_norm: @N"))
    assert (log.norms.tolist(), log.steps) == (NORMS, None)


def test_a_box_that_is_cut_short_is_left_out(read):
    whole = written(RUN, THROUGH_THE_RUN["guided-diffusion"][0])
    for end in ("", "\n", "\n| param_norm | 205 |\n| step | 1"):
        log = read(f"{whole}{RULER}\n| grad_norm | 2 |{end}")
        assert (log.norms.tolist(), log.steps.tolist()) == (NORMS, STEPS)
        assert "The last box, from line 62, is cut short" in log.notes[0]


def test_boxes_without_a_norm_name_their_keys(read):
    with pytest.raises(LogError, match=r"among 'time/fps', 'train/loss'"):
        read(f"{RULER}\n| time/ | |\n|   fps | 9 |\n| train/ | |\n|   loss | 2 |\n{RULER}\n")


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
def test_rounded_steps_are_worked_out_and_show_a_resume(read, style, steps):
    steps, norms = list(steps), [1 + i / 64 for i in range(len(steps))]
    whole = rounded(style, steps, norms)
    crashed = rounded(style, steps[:30], norms[:12] + [99.0] * 18)
    for text in (whole, crashed + rounded(style, steps[12:], norms[12:])):
        log = read(text)
        assert (log.steps.tolist(), log.norms.tolist()) == (steps, norms)
        assert "worked out" in log.notes[0]


def test_the_epoch_shows_a_resume_within_one_rounded_step(read):
    steps = [*range(200, 2401, 200), *range(2200, 5000, 200)]
    rows = [ROUNDINGS["1K"](step) + f" epch:{step / 4000:.2f}\n" for step in steps]
    log = read("".join(row.replace("@N", str(i)) for i, row in enumerate(rows)))
    assert log.norms.tolist() == [*range(10), *range(12, 26)]


def test_rounded_steps_with_no_even_spacing_are_called_approximate(read):
    steps = [500, 510, 1000, 1100, 2000, 3000, 4000, 2200, 3000]
    log = read(rounded("1K", steps, range(1, 10)))
    assert log.norms.tolist() == [1, 2, 3, 4, 5, 8, 9]
    assert "approximate" in log.notes[0]


def test_rounded_steps_do_not_hide_a_second_run_or_rank(read):
    steps = list(range(200, 3000, 200))
    for mixed in (steps * 2, sorted(steps * 2)):
        with pytest.raises(LogError, match="several runs"):
            read(rounded("1K", mixed, range(1, 29)))


def test_a_resume_that_logs_at_other_steps(read):
    def text(*steps):
        return "".join(f"t_env: {step} grad_norm: {step / 8}\n" for step in steps)

    first = (10, 21, 30, 42, 50, 61)
    assert read(text(*first, 33, 44, 53, 64)).steps.tolist() == [10, 21, 30, 33, 44, 53, 64]
    assert read(text(10, 30, 20, 40)).steps.tolist() == [10, 20, 30, 40]
    with pytest.raises(LogError, match="start over at line 7"):
        read(text(*first, 11, 20, 32, 41))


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
def test_the_column_of_each_steps_raw_norm_wins(read, winner, others):
    cells = [(winner, "@N"), *((name, "7@J") for name in others), ("step", "@S")]
    for order in (cells, cells[::-1]):
        header, row = (",".join(part) for part in zip(*order, strict=True))
        text = f"{header}\n{written(RUN, row)}"
        log = read(text)
        assert (log.column, log.norms.tolist(), log.steps.tolist()) == (winner, NORMS, STEPS)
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
def test_columns_that_are_as_likely_are_refused(read, names):
    with pytest.raises(LogError, match=r"several columns fit.*--column"):
        read(f"step,{names}\n" + written(RUN, "@S,@N,2"))


def test_a_total_printed_now_and_then_does_not_beat_the_column_of_each_step(read):
    with pytest.raises(LogError, match="several columns fit"):
        read(written(RUN, "step @S grad_norm @N", "Total grad norm: 3.3"))


def test_sacred_gives_each_metric_its_own_steps(read):
    steps, norms = zip(*RESUMED, strict=True)
    boxed = [{"dtype": "float64", "py/object": "numpy.float64", "value": norm} for norm in norms]
    other = {"epsilon": [1] * 20, "epsilon_T": list(range(20))}
    for document in (
        {**other, "grad_norm": norms, "grad_norm_T": steps},
        {**other, "grad_norm": boxed, "grad_norm_T": steps},
        {"grad_norm": {"steps": steps, "timestamps": ["noon"] * 15, "values": norms}},
    ):
        log = read(json.dumps(document, indent=1))
        assert (log.norms.tolist(), log.steps.tolist()) == (NORMS, STEPS)
