"""The findings that `clipcore replay` draws from the norms and losses in a log."""

import json
import math

import numpy as np
import pytest

from clipcore._cli._main import main


def replay_norms(norms, tmp_path, capsys):
    """Return the verdict on a console log of these norms."""
    lines = [f"step {step} | grad_norm {norm:.5g}\n" for step, norm in enumerate(norms, 1)]
    (tmp_path / "train.log").write_text("".join(lines))
    assert main(["replay", str(tmp_path / "train.log"), "--json", "--rule=1.0"]) == 0
    return json.loads(capsys.readouterr().out)["verdict"]


def healthy_norms(count=1000, seed=0):
    noise = np.random.default_rng(seed).lognormal(0, 0.2, count)
    return (0.3 + 2 * 0.98 ** np.arange(count)) * noise


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_log_is_called_healthy(seed, tmp_path, capsys):
    rises_at_first = healthy_norms(seed=seed) * np.minimum(np.arange(1, 1001) / 100, 1) ** 3
    reaches_zero = healthy_norms(seed=seed) * 0.98 ** np.arange(1000)
    reaches_zero[500::37] *= 100
    scattered = healthy_norms(seed=seed)
    scattered[np.random.default_rng(seed).choice(1000, 15)] *= 5
    for norms in (healthy_norms(seed=seed), rises_at_first, reaches_zero, scattered):
        assert replay_norms(norms, tmp_path, capsys) == ["Healthy: the log shows no trouble."]


def test_the_step_at_which_nans_began_is_reported(tmp_path, capsys):
    norms = healthy_norms()
    norms[399] = math.inf
    assert replay_norms(norms, tmp_path, capsys)[0].startswith(
        "The norm was NaN or inf at step 400,"
    )
    norms[699:] = math.nan
    (finding,) = replay_norms(norms, tmp_path, capsys)
    assert "from step 700 to the end, after a first one at step 400" in finding


def test_spikes_that_crowd_together_are_reported(tmp_path, capsys):
    norms = healthy_norms()
    norms[[299, 799, 839, 859, 869, 875, 879]] *= 8
    (finding,) = replay_norms(norms, tmp_path, capsys)
    assert finding.startswith("Spikes crowd together: 6 of 7 came from step 800 to step 880.")


def test_a_norm_that_grows_with_the_learning_rate_is_reported(tmp_path, capsys):
    """Gradient descent on a parabola is stable up to a learning rate of 2."""
    weight, norms = 1.0, []
    for step, noise in enumerate(np.random.default_rng(0).normal(0, 0.1, 400)):
        norms.append(abs(weight + noise))
        weight -= 0.0058 * step * (weight + noise)
    assert "rose with it, the learning rate is too high" in replay_norms(norms, tmp_path, capsys)[0]

    # The norm is 1 / sqrt(1 - lr / 2) times the noise, which triples shortly before 2.
    for header, row in [
        ("", "step {} | lr {} | grad_norm {}"),
        ("Step;LR;gnorm\n", "{};{};{}"),
    ]:
        for slope, finding in [(0.0058, "had passed about 1."), (-0.001, "rate did not rise")]:
            rows = [row.format(i, (slope < 0) + slope * i, norm) for i, norm in enumerate(norms)]
            (tmp_path / "with_lr.log").write_text(header + "\n".join(rows) + "\n")
            assert main(["replay", str(tmp_path / "with_lr.log"), "--json"]) == 0
            assert finding in json.loads(capsys.readouterr().out)["verdict"][0]


def replay_json_log(tmp_path, capsys, norms, losses=None, rules=()):
    """Return the JSON output of `clipcore replay` on a log of these norms and losses."""
    rows = [{"step": step, "grad_norm": norm} for step, norm in enumerate(norms, 1)]
    for row, loss in zip(rows, () if losses is None else losses, strict=False):
        row.update({"train/loss": loss, "eval/loss": 9.0, "loss_scale": 1024})
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [f"--rule={rule}" for rule in rules]
    assert main(["replay", str(tmp_path / "train.jsonl"), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_notes_on_a_warm_up_come_only_for_a_chosen_rule_and_then_always(tmp_path, capsys):
    def notes(norms, *rules):
        summary = replay_json_log(tmp_path, capsys, norms, rules=rules)
        assert "warm" not in " ".join(summary["verdict"])
        return [note for note in summary["notes"] if "warming up" in note]

    norms = healthy_norms(100)
    (note,) = notes(norms, "ema_clip(warmup_steps=20)", "spike_guard", "no_op", "1.0")
    assert "had no limit, for the first 20 norms. To act" in note
    (note,) = notes(norms[:50], "skip_spikes()")
    assert "still warming up when the log ended" in note
    norms[11] *= 300
    assert notes(norms) == []
    assert "at step 12, fell inside that warm-up" in notes(norms, "ema_clip")[0]


def falling_losses(count=1000):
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
    losses = falling_losses()
    losses[600:] = from_step_601(losses[600:])
    (verdict,) = replay_json_log(tmp_path, capsys, healthy_norms(), losses)["verdict"]
    assert finding in verdict


def test_learning_after_a_jump_at_the_start_is_no_collapse(tmp_path, capsys):
    losses = np.concatenate([np.full(50, 9.0), 0.01 + 60 * 0.98 ** np.arange(950)])
    (verdict,) = replay_json_log(tmp_path, capsys, healthy_norms(), losses)["verdict"]
    assert verdict.startswith("Healthy")


def test_learning_after_a_reset_while_the_loss_still_falls_is_no_collapse(tmp_path, capsys):
    """Pruning in the lottery-ticket way resets the weights after the first epoch."""
    losses = 0.005 + 2.3 * 0.975 ** np.concatenate([np.arange(80), np.arange(920)])
    (verdict,) = replay_json_log(tmp_path, capsys, healthy_norms(), losses)["verdict"]
    assert verdict.startswith("Healthy")


def test_a_loss_that_jumps_with_each_rollout_is_healthy(tmp_path, capsys):
    floors = np.repeat([7.0, 13, 21, 28, 20, 20], 170)
    losses = (floors + np.tile(25 * 0.97 ** np.arange(170), 6))[:1000]
    (verdict,) = replay_json_log(tmp_path, capsys, healthy_norms(), losses)["verdict"]
    assert verdict.startswith("Healthy")


def test_crowded_spikes_are_no_finding_while_the_loss_falls(tmp_path, capsys):
    norms = healthy_norms()
    norms[[799, 839, 859, 869, 875, 879]] *= 30
    (verdict,) = replay_json_log(tmp_path, capsys, norms, falling_losses())["verdict"]
    assert verdict.startswith("Healthy")
    assert "The norm spiked at step 800, 840, 860, 870 and 2 more" in verdict


def test_a_loss_around_zero_is_not_judged(tmp_path, capsys):
    losses = np.linspace(-0.02, 0.3, 1000)
    (verdict,) = replay_json_log(tmp_path, capsys, healthy_norms(), losses)["verdict"]
    assert verdict.startswith("Healthy")
    assert "the verdict does not rest on it" in verdict


def test_losses_from_before_a_resume_are_left_out(tmp_path, capsys):
    steps = [*range(300), *range(200, 400)]
    losses = [*falling_losses(200), *[50.0] * 100, *falling_losses(400)[200:]]
    rows = [f"{step},{loss},1.{step % 7}" for step, loss in zip(steps, losses, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join(["step,Loss,grad_norm", *rows]) + "\n")
    assert main(["replay", str(tmp_path / "log.csv"), "--json"]) == 0
    (verdict,) = json.loads(capsys.readouterr().out)["verdict"]
    assert verdict.startswith("Healthy")
    assert "jumped" not in verdict


@pytest.mark.parametrize(
    ("norms", "finding"),
    [
        (np.zeros(60), "Every norm is 0 from step 1 on"),
        (np.full(60, math.nan), "NaN or inf from the start"),
        (
            healthy_norms(300) * np.repeat([1, 1e-4], [200, 100]),
            "at step 201 and did not come back",
        ),
        (healthy_norms(300) * np.repeat([1e4, 1], [3, 297]), "Healthy"),
    ],
)
def test_norms_that_vanish_or_are_never_finite_are_reported(norms, finding, tmp_path, capsys):
    (verdict,) = replay_json_log(tmp_path, capsys, norms)["verdict"]
    assert finding in verdict
