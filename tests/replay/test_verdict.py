"""Each verdict, on a run or a log that really has that trouble."""

import json
import math

import numpy as np
import pytest
import torch

import clipcore
import clipcore_torch
from clipcore._cli import _report_plot
from clipcore._cli._main import main
from clipcore._cli._monitors import read_monitors
from clipcore._guard._curve import CurveBins
from clipcore._report._evidence import Evidence
from clipcore._report._findings import warnings_on
from clipcore._report._losses import LossHistory
from guarded import Run, adamw, make_model, rollbacks_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GENTLE = 0.003
BAD_TARGETS = torch.tensor([1, 1, 1, 1, 300])


def run_at(rate=GENTLE, **options):
    return Run(lambda model: adamw(model, rate), **options)


def findings_of(run):
    """Each finding's later lines are indented."""
    return run.guard.report().partition("\n\n")[0].replace("\n  ", " ").splitlines()


def test_a_healthy_run():
    assert findings_of(run_at()) == ["No step has been taken yet."]
    (finding,) = findings_of(run := run_at().train(100))
    assert finding.startswith("Healthy: no spike, and no NaN. The loss went from ")
    for _ in range(3):
        run.train(1, lambda batch: batch * torch.tensor([1, 1, 1, 1, 2])).train(9)
    assert findings_of(run)[0].startswith("Healthy: 3 spikes clipped, nothing else.")


def test_a_rate_that_is_too_high():
    (finding,) = findings_of(run_at(0.3).train(100))
    assert finding.startswith("The learning rate is too high, so the guard has lowered it since")
    assert finding.endswith(" instead of 0.3.")


def test_a_monitor_alone_sees_that_too(tmp_path, capsys):
    run, clip = run_at(0.3, is_guarded=False), clipcore_torch.monitor(clipcore.step_guard())
    with clip.attach(run.optimizers, run.model):
        run.train(60)
    (tmp_path / "state.json").write_text(json.dumps(clip.state_dict()))
    assert main(["report", str(tmp_path / "state.json")]) == 0
    assert capsys.readouterr().out.startswith("The learning rate looks too high: in the steps")


def test_bad_batches_in_a_run_that_learns_are_a_fact():
    run = run_at()
    for _ in range(3):
        run.train(39).train(1, lambda batch: batch * BAD_TARGETS)
    (finding,) = findings_of(run.train(20))
    assert finding.startswith("Healthy: 3 spikes clipped")
    assert "The norm spiked at step 40, 80 and 120, " in finding
    assert finding.endswith("Each was clipped or skipped.")


@pytest.mark.parametrize("sees_the_loss", [True, False])
def test_a_layer_whose_gradients_spike_is_unstable_unless_the_run_learns(sees_the_loss):
    run = run_at()
    if not sees_the_loss:
        run.guard.observe_loss = lambda loss: None
    run.model[3].weight.register_hook(lambda grad: grad * (1 if run.steps % 25 else 200))
    (finding,) = findings_of(run.train(110))
    assert finding.startswith("Healthy" if sees_the_loss else "The layer 3 looks unstable")
    assert "layer 3" in finding
    assert "4 of 4 spikes from step 25 on" in finding


def test_a_layer_whose_own_rate_is_too_high():
    def optimizer(model):
        others = [param for name, param in model.named_parameters() if name != "0.weight"]
        groups = [{"params": others}, {"params": [model[0].weight], "lr": 3.0}]
        return torch.optim.AdamW(groups, GENTLE)

    (finding,) = findings_of(Run(optimizer).train(100))
    assert finding.startswith("The bound holds back 0.weight on nearly every step")


@pytest.mark.parametrize(
    ("shares", "last_loss", "expected"),
    [
        ([0.95, 0.95, 0.4, 0], 0.1, []),
        ([0.95, 0.95, 0.4, 0], 1.5, ["bounded rate"]),
        ([0.95, 0, 0, 0], 0.1, ["held back"]),
    ],
)
def test_many_bounded_tensors_are_no_warning_in_a_run_that_has_learned(shares, last_loss, expected):
    losses = LossHistory(np.geomspace(2.3, last_loss, 100), str)
    run = Evidence(100, losses=losses, far_over=dict(zip("abcd", shares, strict=True)))
    assert list(warnings_on(run)) == expected


@pytest.mark.parametrize(("last_far_step", "is_found"), [(240, False), (1150, True)])
def test_a_long_run_is_judged_by_its_bounded_steps_also_after_they_end(last_far_step, is_found):
    run = Evidence(3000)
    for step in range(1, 3001):
        share = 0.6 if step <= last_far_step else 0
        run.log.curve.add(
            step, None, is_lost=False, is_bounded=share > 0, share_far_over=share, update_ratio=0.01
        )
    assert ("bounded rate" in warnings_on(run)) is is_found


def test_a_nan_with_its_origin():
    def spoiled(batch):
        batch[7, 0] = math.nan
        return batch

    run = run_at().train(20).train(1, spoiled).train(20).train(1, spoiled).train(5)
    assert findings_of(run) == [
        "Step 21 had NaN or inf, which began in the input, in micro-batch 0, row 7. It was "
        "skipped. Clean that data, or leave it out. In all, 2 steps had NaN or inf, the last at 42."
    ]


def test_a_rollback_in_the_text_the_json_and_the_plot(tmp_path, capsys):
    run = run_at(0.01).train(70)
    run.optimizers[0].state[run.model[3].weight]["exp_avg"][0, 0] = math.nan
    (event,) = rollbacks_of(run.train(30).guard)
    rollback, nan = findings_of(run)
    assert rollback.startswith(f"The guard rolled back once, from step {event['step']} to step 40")
    assert nan.startswith("Step 71 had NaN or inf, which began in the optimizer's state for 3.")

    torch.save({"guard": run.guard.state_dict()}, path := tmp_path / "run.pt")
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out.replace(f"Source   {path}\n", "") == run.guard.report() + "\n"
    assert main(["report", str(path), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["monitors"]
    assert (found["verdict"], found["rollbacks"]) == ([rollback, nan], [event])
    assert found["bad_steps"][0]["origin"]["module"] == "3"

    losses, shares = _report_plot.draw(read_monitors(str(path))).axes[:2]
    steps, values = losses.lines[0].get_data()
    assert (steps[-1], values[-1]) == (100, pytest.approx(run.loss))
    assert losses.patches[0].get_bbox().intervalx.tolist() == [40, event["step"]]
    assert shares.get_ylabel() == "steps\nbounded"


def test_a_long_runs_curve_stays_small_and_keeps_its_means():
    curve = CurveBins()
    for step in range(1, 4097):
        signs = {"is_lost": False, "share_far_over": 0.0, "update_ratio": 0.1}
        curve.add(step, float(step), is_bounded=step % 4 == 0, **signs)
    course = CurveBins.load(json.loads(json.dumps(curve.dump()))).means()
    assert course.step.tolist() == [*range(32, 4097, 32)]
    assert course.loss.tolist() == (course.step - 15.5).tolist()
    assert set(course.share_bounded) == {0.25}


@pytest.mark.parametrize(
    ("rule", "factor", "why"),
    [(None, math.nan, "held NaN or inf"), (clipcore.skip_above(30), 300, "as spikes")],
)
def test_a_run_whose_steps_are_skipped(rule, factor, why):
    run = run_at(rule=rule, recover=False, model=make_model(batch_norm=False))
    for _ in range(6):
        run.train(1).train(9, lambda batch: batch * torch.tensor([1, 1, 1, 1, factor]))
    finding = findings_of(run)[0]
    assert finding.startswith("The run has nearly stopped learning")
    assert "54 of the last 60" in finding
    assert why in finding


def test_nans_of_long_ago_are_not_why_a_rule_skips_steps_now():
    run = run_at(rule=clipcore.skip_above(30), recover=False, model=make_model(batch_norm=False))
    run.train(8, lambda batch: batch * math.nan)
    for _ in range(22):
        run.train(1).train(9, lambda batch: batch * BAD_TARGETS)
    assert "as spikes" in findings_of(run)[0]


def test_a_run_that_a_loss_scaler_has_stopped():
    run, scaler = run_at(), torch.amp.GradScaler("cpu")
    run.train(5)
    run.update = lambda: (scaler.step(run.optimizers[0]), scaler.update())
    scaler.scale(torch.ones(()))
    finding = findings_of(run.train(60, lambda batch: batch * math.nan))[0]
    assert finding.startswith("The run has nearly stopped learning")
    assert "NaN or inf" in finding


def test_a_huge_batch_that_batch_norm_hides():
    run = run_at().train(20).train(1, lambda batch: batch * torch.tensor([1e6] * 4 + [1])).train(5)
    assert findings_of(run)[0].endswith(
        "at step 21. The guard put them back: look at the data there."
    )


def test_a_loss_that_does_not_fall_is_pointed_out():
    def with_random_targets(batch):
        return torch.cat([batch[:, :-1], torch.randn(len(batch), 1) * 5], 1)

    (finding,) = findings_of(run_at().train(150, with_random_targets))
    assert "either it does not measure progress, as in a GAN, or the model is not" in finding


def test_a_loss_that_rises_in_silence():
    run = Run(lambda model: adamw(model, GENTLE, maximize=True), recover=False).train(150)
    assert findings_of(run)[0].startswith("The loss rose from")


# Logs


def replayed(norms, tmp_path, capsys, *rules):
    lines = [f"step {step} | grad_norm {norm:.5g}\n" for step, norm in enumerate(norms, 1)]
    (tmp_path / "train.log").write_text("".join(lines))
    options = [f"--rule={rule}" for rule in rules or ["1.0"]]
    assert main(["replay", str(tmp_path / "train.log"), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["verdict"]


def calm(count=1000, seed=0):
    return (0.3 + 2 * 0.98 ** np.arange(count)) * np.random.default_rng(seed).lognormal(
        0, 0.2, count
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_log(seed, tmp_path, capsys):
    rises_at_first = calm(seed=seed) * np.minimum(np.arange(1, 1001) / 100, 1) ** 3
    reaches_zero = calm(seed=seed) * 0.98 ** np.arange(1000)
    reaches_zero[500::37] *= 100
    scattered = calm(seed=seed)
    scattered[np.random.default_rng(seed).choice(1000, 15)] *= 5
    for norms in (calm(seed=seed), rises_at_first, reaches_zero, scattered):
        assert replayed(norms, tmp_path, capsys) == ["Healthy: the log shows no trouble."]


def test_where_nans_began(tmp_path, capsys):
    norms = calm()
    norms[399] = math.inf
    assert replayed(norms, tmp_path, capsys)[0].startswith("The norm was NaN or inf at step 400,")
    norms[699:] = math.nan
    (finding,) = replayed(norms, tmp_path, capsys)
    assert "from step 700 to the end, after a first one at step 400" in finding


def test_spikes_that_crowd_together(tmp_path, capsys):
    norms = calm()
    norms[[299, 799, 839, 859, 869, 875, 879]] *= 8
    (finding,) = replayed(norms, tmp_path, capsys)
    assert finding.startswith("Spikes crowd together: 6 of 7 came from step 800 to step 880.")


def test_a_norm_that_grows_with_the_rate(tmp_path, capsys):
    """Gradient descent on a parabola is stable up to a rate of 2."""
    weight, norms = 1.0, []
    for step, noise in enumerate(np.random.default_rng(0).normal(0, 0.1, 400)):
        norms.append(abs(weight + noise))
        weight -= 0.0058 * step * (weight + noise)
    assert "rose with it, the rate is too high" in replayed(norms, tmp_path, capsys)[0]

    # The norm is 1 / sqrt(1 - rate / 2) times the noise, which triples shortly before 2.
    for header, row in [
        ("", "step {} | lr {} | grad_norm {}"),
        ("Step;LR;gnorm\n", "{};{};{}"),
    ]:
        for slope, finding in [(0.0058, "had passed about 1."), (-0.001, "rate did not rise")]:
            rows = [row.format(i, (slope < 0) + slope * i, norm) for i, norm in enumerate(norms)]
            (tmp_path / "with_rate.log").write_text(header + "\n".join(rows) + "\n")
            assert main(["replay", str(tmp_path / "with_rate.log"), "--json"]) == 0
            assert finding in json.loads(capsys.readouterr().out)["verdict"][0]


def replay_of(tmp_path, capsys, norms, losses=None, rules=()):
    rows = [{"step": step, "grad_norm": norm} for step, norm in enumerate(norms, 1)]
    for row, loss in zip(rows, () if losses is None else losses, strict=False):
        row.update({"train/loss": loss, "eval/loss": 9.0, "loss_scale": 1024})
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [f"--rule={rule}" for rule in rules]
    assert main(["replay", str(tmp_path / "train.jsonl"), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_notes_on_a_warm_up_come_only_for_a_chosen_rule_and_then_always(tmp_path, capsys):
    def notes(norms, *rules):
        found = replay_of(tmp_path, capsys, norms, rules=rules)
        assert "warm" not in " ".join(found["verdict"])
        return [note for note in found["notes"] if "warming up" in note]

    norms = calm(100)
    (note,) = notes(norms, "ema_clip(warmup_steps=20)", "spike_guard", "no_op", "1.0")
    assert "had no limit, for the first 20 norms. To act" in note
    (note,) = notes(norms[:50], "skip_spikes()")
    assert "still warming up when the log ended" in note
    norms[11] *= 300
    assert notes(norms) == []
    assert "at step 12, fell inside that warm-up" in notes(norms, "ema_clip")[0]


def falling(count=1000):
    return 0.5 + 2 * 0.99 ** np.arange(count) + np.random.default_rng(0).normal(0, 0.03, count)


@pytest.mark.parametrize(
    ("from_step_601", "finding"),
    [
        (lambda losses: losses, "Healthy: the log shows no trouble. The loss went from 2.3"),
        (lambda losses: losses + 2, "near step 601, and stayed up"),
        (lambda losses: losses + 2 * 0.95 ** np.arange(400), "Healthy"),
        (lambda losses: losses * 0, "to 0 near step 601"),
        (lambda losses: 9 * 0.9 ** np.arange(400), "near step 601, and then collapsed"),
    ],
)
def test_a_log_is_judged_by_its_loss(from_step_601, finding, tmp_path, capsys):
    losses = falling()
    losses[600:] = from_step_601(losses[600:])
    (found,) = replay_of(tmp_path, capsys, calm(), losses)["verdict"]
    assert finding in found


def test_learning_after_a_jump_at_the_start_is_no_collapse(tmp_path, capsys):
    losses = np.concatenate([np.full(50, 9.0), 0.01 + 60 * 0.98 ** np.arange(950)])
    (found,) = replay_of(tmp_path, capsys, calm(), losses)["verdict"]
    assert found.startswith("Healthy")


def test_crowded_spikes_are_no_trouble_while_the_loss_falls(tmp_path, capsys):
    norms = calm()
    norms[[799, 839, 859, 869, 875, 879]] *= 30
    (found,) = replay_of(tmp_path, capsys, norms, falling())["verdict"]
    assert found.startswith("Healthy")
    assert "The norm spiked at step 800, 840, 860, 870 and 2 more" in found


def test_a_loss_around_zero_is_not_judged(tmp_path, capsys):
    losses = np.linspace(-0.02, 0.3, 1000)
    (found,) = replay_of(tmp_path, capsys, calm(), losses)["verdict"]
    assert found.startswith("Healthy")
    assert "the verdict does not rest on it" in found


def test_losses_from_before_a_resume_are_left_out(tmp_path, capsys):
    steps = [*range(300), *range(200, 400)]
    losses = [*falling(200), *[50.0] * 100, *falling(400)[200:]]
    rows = [f"{step},{loss},1.{step % 7}" for step, loss in zip(steps, losses, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join(["step,Loss,grad_norm", *rows]) + "\n")
    assert main(["replay", str(tmp_path / "log.csv"), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["verdict"]
    assert found.startswith("Healthy")
    assert "jumped" not in found


@pytest.mark.parametrize(
    ("norms", "finding"),
    [
        (np.zeros(60), "Every norm is 0 from step 1 on"),
        (np.full(60, math.nan), "NaN or inf from the start"),
        (calm(300) * np.repeat([1, 1e-4], [200, 100]), "at step 201 and did not come back"),
        (calm(300) * np.repeat([1e4, 1], [3, 297]), "Healthy"),
    ],
)
def test_norms_that_vanish_or_are_never_finite(norms, finding, tmp_path, capsys):
    (found,) = replay_of(tmp_path, capsys, norms)["verdict"]
    assert finding in found
