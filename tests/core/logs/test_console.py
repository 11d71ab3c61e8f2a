"""Made-up console output in the styles of known trainers, each whole and after a resume."""

import pytest

from clipcore._logs import LogError
from sample_logs import EVERY, RESUMED, RULER, RUN, RUN_NORMS, RUN_STEPS, format_run, read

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
def test_a_trainers_log_gives_the_norm_of_each_step(style):
    for run in (RUN, RESUMED):
        log = read(format_run(run, *(THROUGH_THE_RUN | WITHIN_EPOCHS)[style]))
        assert (log.norms.tolist(), log.spacing, log.is_evenly_spaced) == (RUN_NORMS, EVERY, True)
        assert ("3 earlier norms are left out" in " ".join(log.notes)) == (run is RESUMED)
        if style in THROUGH_THE_RUN:
            assert log.steps.tolist() == RUN_STEPS
        else:
            epochs, steps = log.in_epochs
            assert (epochs.tolist(), steps.tolist()) == (sorted([1, 2, 3] * 4), RUN_STEPS[:4] * 3)


def test_epoch_summaries_are_left_out_unless_the_log_has_nothing_else():
    row, summary = WITHIN_EPOCHS["espnet"]
    assert "left out: 3, first at line 5" in read(format_run(RUN, row, summary)).notes[0]
    assert read(format_run(RUN, "", summary)).norms.tolist() == [3.3] * 3


@pytest.mark.parametrize("row", ["epoch @E | step @S | gnorm @N", "Averaged stats: gnorm @N"])
def test_steps_that_read_like_summaries_are_kept(row):
    assert read(format_run(RUN, row) + "step 130 gnorm 2\n").norms.tolist() == [*RUN_NORMS, 2]


def test_a_box_that_is_cut_short_is_left_out():
    whole = format_run(RUN, THROUGH_THE_RUN["guided-diffusion"][0])
    for end in ("", "\n", "\n| param_norm | 205 |\n| step | 1"):
        log = read(f"{whole}{RULER}\n| grad_norm | 2 |{end}")
        assert (log.norms.tolist(), log.steps.tolist()) == (RUN_NORMS, RUN_STEPS)
        assert "The last box, from line 62, is cut short" in log.notes[0]


def test_boxes_without_a_norm_name_their_keys():
    with pytest.raises(LogError, match=r"among 'time/fps', 'train/loss'"):
        read(f"{RULER}\n| time/ | |\n|   fps | 9 |\n| train/ | |\n|   loss | 2 |\n{RULER}\n")


def test_a_bare_number_in_brackets_is_a_step_only_if_it_keeps_rising():
    steps = [*range(100, 1300, 100), 1100, 1200, 1300]
    log = read("".join(f"[{step}] grad_norm={i}\n" for i, step in enumerate(steps, 1)))
    assert log.norms.tolist() == [*range(1, 11), 13, 14, 15]
    for ranks in (2, 8):
        log = read("".join(f"[{i % ranks}] grad_norm={i + 1}\n" for i in range(40)))
        assert (log.steps, len(log.norms)) == (None, 40)


def test_the_largest_of_five_quartiles_is_read_with_a_note():
    log = read("".join(f"grad-norm quartiles 1 2.0e+00 3 4 {n}, threshold=9\n" for n in (5, 60)))
    assert log.norms.tolist() == [5, 60]
    assert ["largest" in note for note in log.notes] == [True]
