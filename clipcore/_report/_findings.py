"""The one list of findings, on which warnings, `report()` and `clipcore replay` all draw.

A finding is a function of the evidence. If its test holds, it returns a few sentences with the
evidence and the cure. The gravest come first.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from clipcore._errors import listed, printable
from clipcore._report import _about_losses as losses
from clipcore._report import _about_norms as norms
from clipcore._report import _about_steps as steps
from clipcore._report._evidence import Evidence
from clipcore._report._healthy import describe_healthy_run


class Finding(NamedTuple):
    """One kind of trouble.

    Attributes:
        warns: Whether it is also a warning during the run. The guard logs its own actions instead.
        unless: The findings of which this would only be a symptom.
    """

    kind: str
    test: Callable[[Evidence], str | None]
    warns: bool = False
    unless: tuple[str, ...] = ()


def _of_fault(kind: str, template: str, *, unless: tuple[str, ...] = ()) -> Finding:
    """A finding whose test is one of the checks in `_guard/_checks.py` or `_during_run.py`."""

    def test(run: Evidence) -> str | None:
        if (fault := run.log.record.faults.get(kind)) is None:
            return None
        names = listed([*map(printable, fault.names)], fault.total) if fault.names else ""
        return template.format(
            *fault.values,
            0,
            0,
            step=f"{fault.step:,}",
            names=names,
            where=names and f", in {names}",
        )

    return Finding(kind, test, warns=True, unless=unless)


_STILL = "Some weights do not move: {names}. Since step {step} they have "
_IF_MEANT = " If they are meant to stay as they are, freeze them."
_WRONG_RATE = ("zero rate", "negative rate", "group rate")
_NOT_MOVING = (*_WRONG_RATE, "not in optimizer", "no gradient", "zero gradient", "rounding")
_BROKEN = ("lost steps", "loss scale", "uncleared", "float16 state", "negative rate")
_TOO_FAST = ("limited rate", "bounded rate")
_CAUSES_OF_SPIKES = (*_BROKEN, *_TOO_FAST, "held back", "norm collapse", "loss collapse")

FINDINGS = (
    _of_fault(
        "loss scale",
        "The loss scale is draining: since step {step} it has fallen from {0:.3g} to {1:.3g}, so "
        "small gradients underflow to zero. No scale cures that NaN, so it is not an overflow: "
        "look for a root, log or division at 0, or run without the scaler so that the guard can "
        "trace it.",
    ),
    Finding("lost steps", steps.lost_steps, warns=True),
    _of_fault(
        "negative rate",
        "The learning rate has been negative since step {step}, so each step makes the loss "
        "worse. Look for a schedule that runs past its end.",
    ),
    _of_fault(
        "zero rate",
        "The weights do not move: since step {step} the learning rate has been 0. Look at the "
        "schedule, and at how often it is stepped.",
    ),
    _of_fault(
        "group rate",
        _STILL + "had a learning rate of 0 or below. Look at their group's schedule." + _IF_MEANT,
        unless=("zero rate", "negative rate"),
    ),
    _of_fault(
        "uncleared",
        "Gradients are never cleared: since step {step}, each backward pass has added to the last "
        "step's. Call optimizer.zero_grad() once a step. A fixed clip hides this, as it shrinks "
        "the old gradients.",
    ),
    _of_fault(
        "float16 state",
        "The optimizer's state holds NaN or inf{where}: by step {step} it had overflowed or "
        "underflowed in float16, which stops the weights from learning. Keep the weights and the "
        "state in float32 and use mixed precision, or use bfloat16.",
    ),
    _of_fault(
        "state",
        "The optimizer's state holds NaN or inf{where}, so those weights no longer learn. It was "
        "found at step {step}. Load an earlier checkpoint, or start with a new optimizer.",
    ),
    _of_fault(
        "not in optimizer",
        _STILL
        + "had a gradient, but they are not in the optimizer. Build the optimizer after the last "
        "change to the model." + _IF_MEANT,
    ),
    _of_fault(
        "no gradient",
        _STILL + "had no gradient. Look for detach, no_grad, or a layer that the loss does not "
        "use." + _IF_MEANT,
        unless=("not in optimizer",),  # The optimizer then holds the tensors that were replaced.
    ),
    _of_fault(
        "zero gradient",
        _STILL + "had a gradient of exactly zero. Look for dead or saturated activations, a factor "
        "of zero, or a gradient that is stopped." + _IF_MEANT,
        unless=("loss scale",),
    ),
    _of_fault(
        "rounding",
        _STILL + "had most of their updates round away, as those are too "
        "small for bfloat16 or float16. Keep the weights in float32 and use mixed precision, or "
        "use an optimizer with stochastic rounding.",
    ),
    _of_fault(
        "resume",
        "The loss jumped at the resume, from {0:.3g} to {1:.3g} at step {step}, which is most of "
        "the way back to its first value. Unless the data has changed, the weights were not "
        "loaded: look for keys that did not match.",
    ),
    Finding("limited rate", steps.limited_rate, unless=_BROKEN),
    Finding("bounded rate", steps.bounded_rate, warns=True, unless=(*_BROKEN, "limited rate")),
    Finding("held back", steps.tensors_held_back, warns=True, unless=(*_BROKEN, *_TOO_FAST)),
    Finding("actions", steps.guards_actions),
    Finding("nonfinite", steps.nonfinite_steps, unless=("loss scale",)),
    Finding("buffers", steps.ruined_buffers, warns=True),
    _of_fault(
        "variances",
        "A bad batch has left NaN, inf or huge values in {names} by step {step}, which skipping or "
        "clipping does not undo. Training looks well, but evaluation is wrong: reset those layers' "
        "running statistics, or load an earlier checkpoint.",
    ),
    _of_fault(
        "first steps",
        "Step {step} was a spike, {0:.0f} times the norm of the others, and was not clipped. It "
        "has filled the optimizer's moments, which shrinks its updates for thousands of steps: "
        "start again with a rule that has a max_norm or warmup_clip, or with another first batch.",
    ),
    Finding("loss collapse", losses.collapse, unless=(*_BROKEN,)),
    Finding("norm collapse", norms.collapse, unless=(*_BROKEN, "loss collapse", "zero gradient")),
    Finding("loss jump", losses.lasting_jump, unless=(*_BROKEN, *_TOO_FAST, "resume")),
    Finding("norm growth", norms.growth, unless=(*_BROKEN, *_TOO_FAST, "loss jump")),
    Finding("loss rise", losses.rise, unless=(*_BROKEN, *_TOO_FAST, "loss jump", "resume")),
    Finding("low rate", losses.low_rate, unless=(*_BROKEN, *_NOT_MOVING, "norm collapse")),
    Finding("layer", norms.unstable_layer, unless=_CAUSES_OF_SPIKES),
    Finding("crowd", norms.crowded_spikes, unless=(*_CAUSES_OF_SPIKES, "layer", "actions")),
    Finding(
        "spikes", norms.bad_batches, unless=(*_CAUSES_OF_SPIKES, "layer", "crowd", "norm growth")
    ),
)
_BEHIND_WARNINGS = {kind for each in FINDINGS if each.warns for kind in (each.kind, *each.unless)}


def diagnose(run: Evidence, findings: Iterable[Finding] = FINDINGS) -> Mapping[str, str]:
    """The findings that hold, by kind."""
    found: dict[str, str] = {}
    for finding in findings:
        if found.keys().isdisjoint(finding.unless) and (text := finding.test(run)):
            found[finding.kind] = text
    return found


def verdict_on(run: Evidence) -> list[str]:
    if not (run.steps or len(run.norms.values) or run.lost.tries):
        return ["No step has been taken yet."]
    lines = [line for text in diagnose(run).values() for line in text.splitlines()]
    return lines or [describe_healthy_run(run)]


def warnings_on(run: Evidence) -> dict[str, str]:
    """The findings that are also warnings, by kind. Warnings start in lower case."""
    found = diagnose(run, (each for each in FINDINGS if each.kind in _BEHIND_WARNINGS))
    texts = {each.kind: found[each.kind] for each in FINDINGS if each.warns and each.kind in found}
    return {kind: text[0].lower() + text[1:].removesuffix(".") for kind, text in texts.items()}
