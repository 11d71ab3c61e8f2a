"""The findings on guarded runs that really have each fault."""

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
from clipcore._report._evidence import Evidence, LossSeries
from clipcore._report._findings import make_warnings
from guarded import Run, adamw, make_model, rollbacks_of

# These runs fail on purpose. The tests of `_run_checks` and `_run_warnings` check their warnings.
pytestmark = pytest.mark.filterwarnings("ignore::clipcore._errors.ClipWarning")
GOOD_LR = 0.003
BAD_TARGETS = torch.tensor([1, 1, 1, 1, 300])


def make_run(lr=GOOD_LR, **options):
    return Run(lambda model: adamw(model, lr), **options)


def read_findings(run):
    """Return the findings of the report, and join the indented lines that continue each one."""
    return run.guard.report().partition("\n\n")[0].replace("\n  ", " ").splitlines()


def test_a_healthy_run_is_called_healthy():
    assert read_findings(make_run()) == ["No step has been taken yet."]
    (finding,) = read_findings(run := make_run().train(100))
    assert finding.startswith("Healthy: no spike, and no NaN. The loss went from ")
    for _ in range(3):
        run.train(1, lambda batch: batch * torch.tensor([1, 1, 1, 1, 2])).train(9)
    assert read_findings(run)[0].startswith("Healthy: 3 spikes clipped, nothing else.")


def test_a_learning_rate_that_is_too_high_is_reported_with_a_better_one():
    (finding,) = read_findings(make_run(0.3).train(100))
    assert finding.startswith("The learning rate is too high, so the guard has lowered it since")
    assert finding.endswith(" instead of 0.3.")


def test_a_monitor_without_a_guard_reports_a_learning_rate_that_is_too_high(tmp_path, capsys):
    run, clip = make_run(0.3, is_guarded=False), clipcore_torch.monitor(clipcore.step_guard())
    with clip.attach(run.optimizers, run.model):
        run.train(60)
    (tmp_path / "state.json").write_text(json.dumps(clip.state_dict()))
    assert main(["report", str(tmp_path / "state.json")]) == 0
    assert capsys.readouterr().out.startswith("The learning rate looks too high: in the steps")


def test_bad_batches_in_a_run_that_learns_are_mentioned_without_advice():
    run = make_run()
    for _ in range(3):
        run.train(39).train(1, lambda batch: batch * BAD_TARGETS)
    (finding,) = read_findings(run.train(20))
    assert finding.startswith("Healthy: 3 spikes clipped")
    assert "The norm spiked at step 40, 80 and 120, " in finding
    assert finding.endswith("Each was clipped or skipped.")


@pytest.mark.parametrize("sees_the_loss", [True, False])
def test_a_layer_whose_gradients_spike_is_unstable_unless_the_run_learns(sees_the_loss):
    run = make_run()
    if not sees_the_loss:
        run.guard.observe_loss = lambda loss: None
    run.model[3].weight.register_hook(lambda grad: grad * (1 if run.steps % 25 else 200))
    (finding,) = read_findings(run.train(110))
    assert finding.startswith("Healthy" if sees_the_loss else "The layer 3 looks unstable")
    assert "layer 3" in finding
    assert "4 of 4 spikes from step 25 on" in finding


def test_a_layer_whose_own_learning_rate_is_too_high_is_named():
    def optimizer(model):
        others = [param for name, param in model.named_parameters() if name != "0.weight"]
        groups = [{"params": others}, {"params": [model[0].weight], "lr": 3.0}]
        return torch.optim.AdamW(groups, GOOD_LR)

    (finding,) = read_findings(Run(optimizer).train(100))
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
    losses = LossSeries(np.geomspace(2.3, last_loss, 100), str)
    run = Evidence(100, losses=losses, far_over=dict(zip("abcd", shares, strict=True)))
    assert list(make_warnings(run)) == expected


@pytest.mark.parametrize(("last_far_step", "is_reported"), [(240, False), (1150, True)])
def test_a_long_run_is_judged_by_its_bounded_steps_also_after_they_end(last_far_step, is_reported):
    run = Evidence(3000)
    for step in range(1, 3001):
        share = 0.6 if step <= last_far_step else 0
        run.log.curve.add(
            step, None, is_lost=False, is_bounded=share > 0, share_far_over=share, update_ratio=0.01
        )
    assert ("bounded rate" in make_warnings(run)) is is_reported


def test_a_nan_is_reported_with_its_origin():
    def spoiled(batch):
        batch[7, 0] = math.nan
        return batch

    run = make_run().train(20).train(1, spoiled).train(20).train(1, spoiled).train(5)
    assert read_findings(run) == [
        "Step 21 had NaN or inf, which began in the input, in micro-batch 0, row 7. It was "
        "skipped. Clean that data, or leave it out. In all, 2 steps had NaN or inf, the last at 42."
    ]


def test_a_rollback_appears_in_the_text_the_json_and_the_plot(tmp_path, capsys):
    run = make_run(0.01).train(70)
    run.optimizers[0].state[run.model[3].weight]["exp_avg"][0, 0] = math.nan
    (event,) = rollbacks_of(run.train(30).guard)
    rollback, nan = read_findings(run)
    assert rollback.startswith(f"The guard rolled back once, from step {event['step']} to step 40")
    assert nan.startswith("Step 71 had NaN or inf, which began in the optimizer's state for 3.")

    torch.save({"guard": run.guard.state_dict()}, path := tmp_path / "run.pt")
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out.replace(f"Source   {path}\n", "") == run.guard.report() + "\n"
    assert main(["report", str(path), "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["monitors"]
    assert (summary["verdict"], summary["rollbacks"]) == ([rollback, nan], [event])
    assert summary["bad_steps"][0]["origin"]["module"] == "3"

    losses, shares = _report_plot.draw(read_monitors(str(path))).axes[:2]
    steps, values = losses.lines[0].get_data()
    assert (steps[-1], values[-1]) == (100, pytest.approx(run.loss))
    assert losses.patches[0].get_bbox().intervalx.tolist() == [40, event["step"]]
    assert shares.get_ylabel() == "steps\nbounded"


@pytest.mark.parametrize(
    ("rule", "factor", "why"),
    [(None, math.nan, "held NaN or inf"), (clipcore.skip_above(30), 300, "as spikes")],
)
def test_a_run_whose_steps_are_mostly_skipped_is_reported(rule, factor, why):
    run = make_run(rule=rule, recover=False, model=make_model(batch_norm=False))
    for _ in range(6):
        run.train(1).train(9, lambda batch: batch * torch.tensor([1, 1, 1, 1, factor]))
    finding = read_findings(run)[0]
    assert finding.startswith("The run has nearly stopped learning")
    assert "54 of the last 60" in finding
    assert why in finding


def test_nans_of_long_ago_are_not_why_a_rule_skips_steps_now():
    run = make_run(rule=clipcore.skip_above(30), recover=False, model=make_model(batch_norm=False))
    run.train(8, lambda batch: batch * math.nan)
    for _ in range(22):
        run.train(1).train(9, lambda batch: batch * BAD_TARGETS)
    assert "as spikes" in read_findings(run)[0]


def test_a_run_that_a_loss_scaler_has_stopped_is_reported():
    run, scaler = make_run(), torch.amp.GradScaler("cpu")
    run.train(5)
    run.update = lambda: (scaler.step(run.optimizers[0]), scaler.update())
    scaler.scale(torch.ones(()))
    finding = read_findings(run.train(60, lambda batch: batch * math.nan))[0]
    assert finding.startswith("The run has nearly stopped learning")
    assert "NaN or inf" in finding


def test_a_huge_batch_that_batch_norm_hides_is_reported():
    run = (
        make_run().train(20).train(1, lambda batch: batch * torch.tensor([1e6] * 4 + [1])).train(5)
    )
    assert read_findings(run)[0].endswith(
        "at step 21. The guard put them back: look at the data there."
    )


def test_a_loss_that_does_not_fall_is_pointed_out():
    def with_random_targets(batch):
        return torch.cat([batch[:, :-1], torch.randn(len(batch), 1) * 5], 1)

    (finding,) = read_findings(make_run().train(150, with_random_targets))
    assert "either it does not measure progress, as in a GAN, or the model is not" in finding


def test_a_loss_that_rises_steadily_is_reported():
    run = Run(lambda model: adamw(model, GOOD_LR, maximize=True), recover=False).train(150)
    assert read_findings(run)[0].startswith("The loss rose from")
