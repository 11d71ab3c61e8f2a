"""The one list of findings, on which warnings, `report()` and `clipcore replay` all draw.

A finding is one thing that can be wrong with a run. If it holds, the user gets a few sentences with
the evidence and the cure. A run without any finding is described as healthy.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from clipcore._errors import escape_unprintable, join_names, pluralize
from clipcore._guard._record import Fault
from clipcore._report import _curve_findings as curves
from clipcore._report import _step_findings as steps
from clipcore._report._evidence import Evidence, shorten_step_names


class Finding(NamedTuple):
    """One thing that can be wrong with a run.

    Attributes:
        kind: The finding's name.
        check: Returns the finding's sentences if it holds, and otherwise None.
        warns: True if it is also a warning during the run. The guard logs its own actions instead.
        unless: The earlier findings of which this one would only be a symptom.
    """

    kind: str
    check: Callable[[Evidence], str | None]
    warns: bool = False
    unless: tuple[str, ...] = ()


def _fault_finding(kind: str, template: str, unless: tuple[str, ...] = ()) -> Finding:
    """Make the finding for a `Fault` that `_guard/_run_checks.py` or `_run_warnings.py` sets.

    The template may use the fault's `{step}`, `{names}`, `{in_names}`, and values `{0}` and `{1}`.
    """

    def check(run: Evidence) -> str | None:
        if (fault := run.log.record.faults.get(kind)) is None:
            return None
        names = _list_names(fault)
        in_names = f", in {names}" if names else ""
        values = (*fault.values, 0, 0)  # The zeros stand in for values that a checkpoint lacks.
        return template.format(*values, step=f"{fault.step:,}", names=names, in_names=in_names)

    return Finding(kind, check, warns=True, unless=unless)


def _still_weights_finding(kind: str, cause: str, unless: tuple[str, ...] = ()) -> Finding:
    """Make the finding for a fault that keeps some weights from moving, perhaps on purpose."""
    template = (
        "Some weights do not move: {names}. Since step {step} they have had "
        f"{cause} If they are meant to stay as they are, freeze them."
    )
    return _fault_finding(kind, template, unless)


_WRONG_LR = ("zero rate", "negative rate", "group rate")
_NOT_MOVING = (*_WRONG_LR, "not in optimizer", "no gradient", "zero gradient", "rounding")
_BROKEN = ("lost steps", "loss scale", "uncleared", "float16 state", "negative rate")
_BROKEN_OR_HIGH_LR = (*_BROKEN, "limited rate", "bounded rate")
_CAUSES_OF_SPIKES = (*_BROKEN_OR_HIGH_LR, "held back", "norm collapse", "loss collapse")

# The gravest findings come first.
FINDINGS = (
    _fault_finding(
        "loss scale",
        "The loss scale is draining: since step {step} it has fallen from {0:.3g} to {1:.3g}, so "
        "small gradients underflow to zero. No scale cures that NaN, so it is not an overflow: "
        "look for a root, log or division at 0, or run without the scaler so that the guard can "
        "trace it.",
    ),
    Finding("lost steps", steps.check_lost_steps, warns=True),
    _fault_finding(
        "negative rate",
        "The learning rate has been negative since step {step}, so each step makes the loss "
        "worse. Look for a schedule that runs past its end.",
    ),
    _fault_finding(
        "zero rate",
        "The weights do not move: since step {step} the learning rate has been 0. Look at the "
        "schedule, and at how often it is stepped.",
    ),
    _still_weights_finding(
        "group rate",
        "a learning rate of 0 or below. Look at their group's schedule.",
        unless=("zero rate", "negative rate"),
    ),
    _fault_finding(
        "uncleared",
        "Gradients are never cleared: since step {step}, each backward pass has added to the last "
        "step's. Call optimizer.zero_grad() once a step. A fixed clip hides this, as it shrinks "
        "the old gradients.",
    ),
    _fault_finding(
        "float16 state",
        "The optimizer's state holds NaN or inf{in_names}: by step {step} it had overflowed or "
        "underflowed in float16, which stops the weights from learning. Keep the weights and the "
        "state in float32 and use mixed precision, or use bfloat16.",
    ),
    _fault_finding(
        "state",
        "The optimizer's state holds NaN or inf{in_names}, so those weights no longer learn. It "
        "was found at step {step}. Load an earlier checkpoint, or start with a new optimizer.",
    ),
    _still_weights_finding(
        "not in optimizer",
        "a gradient, but they are not in the optimizer. Build the optimizer after the last change "
        "to the model.",
    ),
    _still_weights_finding(
        "no gradient",
        "no gradient. Look for detach, no_grad, or a layer that the loss does not use.",
        unless=("not in optimizer",),  # The optimizer then holds the tensors that were replaced.
    ),
    _still_weights_finding(
        "zero gradient",
        "a gradient of exactly zero. Look for dead or saturated activations, a factor of zero, or "
        "a gradient that is stopped.",
        unless=("loss scale",),
    ),
    _fault_finding(
        "rounding",
        "Some weights do not move: {names}. Since step {step} they have had most of their updates "
        "round away, as those are too small for bfloat16 or float16. Keep the weights in float32 "
        "and use mixed precision, or use an optimizer with stochastic rounding.",
    ),
    _fault_finding(
        "resume",
        "The loss jumped at the resume, from {0:.3g} to {1:.3g} at step {step}, which is most of "
        "the way back to its first value. Unless the data has changed, the weights were not "
        "loaded: look for keys that did not match.",
    ),
    Finding("limited rate", steps.check_lowered_lr, unless=_BROKEN),
    Finding("bounded rate", steps.check_bounded_run, warns=True, unless=(*_BROKEN, "limited rate")),
    Finding("held back", steps.check_bounded_tensors, warns=True, unless=_BROKEN_OR_HIGH_LR),
    Finding("actions", steps.check_guard_actions),
    Finding("nonfinite", steps.check_nonfinite_steps, unless=("loss scale",)),
    Finding("buffers", steps.check_ruined_buffers, warns=True),
    _fault_finding(
        "variances",
        "A bad batch has left NaN, inf or huge values in {names} by step {step}, which skipping or "
        "clipping does not undo. Training looks healthy, but evaluation is wrong: reset those "
        "layers' running statistics, or load an earlier checkpoint.",
    ),
    _fault_finding(
        "first steps",
        "Step {step} was a spike, {0:.0f} times the norm of the others, and was not clipped. It "
        "has filled the optimizer's moments, which shrinks its updates for thousands of steps: "
        "start again with a rule that has a max_norm or warmup_clip, or with another first batch.",
    ),
    Finding("loss collapse", curves.check_loss_collapse, unless=_BROKEN),
    Finding(
        "norm collapse",
        curves.check_norm_collapse,
        unless=(*_BROKEN, "loss collapse", "zero gradient"),
    ),
    Finding("loss jump", curves.check_loss_jump, unless=(*_BROKEN_OR_HIGH_LR, "resume")),
    Finding("norm growth", curves.check_norm_growth, unless=(*_BROKEN_OR_HIGH_LR, "loss jump")),
    Finding(
        "loss rise", curves.check_loss_rise, unless=(*_BROKEN_OR_HIGH_LR, "loss jump", "resume")
    ),
    Finding("low rate", curves.check_low_lr, unless=(*_BROKEN, *_NOT_MOVING, "norm collapse")),
    Finding("layer", curves.check_unstable_layer, unless=_CAUSES_OF_SPIKES),
    Finding("crowd", curves.check_crowded_spikes, unless=(*_CAUSES_OF_SPIKES, "layer", "actions")),
    Finding(
        "spikes",
        curves.check_big_spikes,
        unless=(*_CAUSES_OF_SPIKES, "layer", "crowd", "norm growth"),
    ),
)
_WARNING_KINDS = {each.kind for each in FINDINGS if each.warns}
_OVERRIDING_KINDS = {kind for each in FINDINGS if each.warns for kind in each.unless}


def make_verdict(run: Evidence) -> list[str]:
    """Return the lines with which a report begins: the findings, or else that all is healthy."""
    if not (run.steps or len(run.norms.values) or run.recent_tries):
        return ["No step has been taken yet."]
    lines = [line for text in _diagnose(run, FINDINGS).values() for line in text.splitlines()]
    return lines or [_describe_healthy_run(run)]


def make_warnings(run: Evidence) -> dict[str, str]:
    """Return the findings that are also warnings, by kind. Warnings start in lower case."""
    relevant = (each for each in FINDINGS if each.warns or each.kind in _OVERRIDING_KINDS)
    return {
        kind: text[0].lower() + text[1:].removesuffix(".")
        for kind, text in _diagnose(run, relevant).items()
        if kind in _WARNING_KINDS
    }


def _diagnose(run: Evidence, findings: Iterable[Finding]) -> dict[str, str]:
    """Return the sentences of each finding that holds and is no mere symptom, by kind."""
    texts: dict[str, str] = {}
    for finding in findings:
        if texts.keys().isdisjoint(finding.unless) and (text := finding.check(run)):
            texts[finding.kind] = text
    return texts


def _describe_healthy_run(run: Evidence) -> str:
    """Return what is worth knowing of a run without a finding. These facts come with no advice."""
    record, limit = run.log.record, run.log.record.limit
    sentences = [f"Healthy: {_describe_events(run)}."]
    if run.losses.is_known:
        sentences.append(_describe_loss_curve(run))
    if spikes := curves.describe_big_spikes(run):
        sentences.append(spikes)
    if suspect := curves.find_spiking_layer(run):
        sentences.append("The layer {} led {}.".format(*suspect))
    if unused := record.faults.get("unused"):
        sentences.append(f"No gradient has reached {_list_names(unused)}.")
    if limit.factor < 0.5:
        sentences.append(
            f"For the last {pluralize(limit.steps_under_half, 'step')} the guard has lowered the "
            f"learning rate, now to {limit.factor:.2g} times the scheduled one."
        )
    elif when := steps.list_event_steps(record, "rate_limited"):
        sentences.append(f"Near step {when} the guard lowered the learning rate for a while.")
    return " ".join(sentences)


def _describe_events(run: Evidence) -> str:
    if run.recording is None:
        return "the log shows no trouble"
    events = run.recording.event_table
    total = int(events.number.max(initial=0))
    if total > len(events.step):  # The monitor has dropped some events, and their actions too.
        counts = [(total - run.nonfinite_steps, "spike", "")]
    else:
        actions = events.action[np.isfinite(events.norm)]
        counts = [(int((actions > 0).sum()), "spike", " clipped")]
        counts.append((int((actions == 0).sum()), "spike", " let through"))
    counts.append((run.nonfinite_steps, "overflow", " of the loss scale skipped"))
    parts = [pluralize(count, noun) + outcome for count, noun, outcome in counts if count]
    return f"{join_names(parts)}, nothing else" if parts else "no spike, and no NaN"


def _describe_loss_curve(run: Evidence) -> str:
    losses = run.losses
    change = f"The loss went from {losses.first:.3g} to {losses.last:.3g}"
    if not losses.has_scale:
        return (
            f"{change}. It began at zero or has been negative, as in policy gradients, so it may "
            "not measure progress, and the verdict does not rest on it."
        )
    if jumps := losses.find_jumps():
        when = join_names(shorten_step_names([losses.step_name(jump.position) for jump in jumps]))
        return f"{change}. It jumped near {when}, as it does when the data or the task changes."
    if losses.has_risen() or (run.steps >= curves.STEPS_TO_FALL and not losses.has_fallen()):
        return (
            f"{change}, so either it does not measure progress, as in a GAN, or the model is not "
            "learning. The verdict does not rest on it."
        )
    return f"{change}."


def _list_names(fault: Fault) -> str:
    return join_names([*map(escape_unprintable, fault.names)], fault.total) if fault.names else ""
