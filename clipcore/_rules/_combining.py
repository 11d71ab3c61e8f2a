"""`chain` and `partition`, which build a rule from others.

Both resolve to `Combined`, which runs its parts in order. A chain resolves each part for all
tensors, and a partition each for those that its pattern matches.
"""

import functools
import operator
from collections.abc import Iterable, Mapping

from clipcore import _settings
from clipcore._engine._layout import Layout, compile_pattern
from clipcore._engine._resolved_rule import Needs, ResolvedRule, RuleInput, RuleResult
from clipcore._engine._state import State
from clipcore._numerics import is_known_equal
from clipcore._rules._rule import HoldsRule, Rule, extract_rule, make_rule, preset, resolve_rule
from clipcore._types import Array, Nonfinite

_DEFAULT = "default"


@preset
def chain(*rules: Rule | HoldsRule, nonfinite: Nonfinite = "auto") -> Rule:
    """Run rules in order, each on the gradients as the one before left them.

    A rule that skips steps is the exception. Wherever it stands, it judges the gradients as they
    came, and the rules that clip learn nothing from a step that it skips. Rules that only rescale
    share one read of the gradients and at most one write.

    The whole has the usual metrics, with the lowest of its parts' limits. A part's counts are of
    the steps that it changed or skipped itself.

    Args:
        rules: Rules, or an adapter's objects without a history, of which only the rule is taken.
            Each one's metrics are under its position, as in `0/limit`.
        nonfinite: See `clip_norm`, for the whole. The parts must leave it to this.

    >>> import clipcore
    >>> rule = clipcore.chain(clipcore.clip_norm(2.0), clipcore.skip_above(100.0))
    >>> clipcore.replay(rule, [1.0, 8.0, 500.0]).clipped_norm.tolist()
    [1.0, 2.0, 0.0]
    """
    if not rules:
        raise ValueError("chain needs at least one rule; no_op() is the rule that does nothing")
    if isinstance(rules[0], (list, tuple)) and not isinstance(rules[0], HoldsRule):
        raise TypeError("chain takes its rules one by one: write chain(*rules)")
    parts = (_check_part(f"chain's part {i}", rule, nonfinite) for i, rule in enumerate(rules))
    return make_rule("chain", _resolve_chain, rules=tuple(parts), nonfinite=nonfinite)


@preset
def partition(
    rules: Mapping[str, Rule | HoldsRule],
    default: Rule | HoldsRule | None = None,
    nonfinite: Nonfinite = "auto",
) -> Rule:
    """Give groups of tensors their own rules, each with its own norm and history.

    If any part skips, the whole step is skipped. Patterns inside a part match only its tensors.

    Args:
        rules: A rule for each name pattern, with patterns as in `exclude`. A tensor belongs to the
            first that matches it. Each one's metrics are under its pattern, as in `vision/norm`.
        default: The rule for all other tensors, with metrics such as `default/norm`. Without one
            they are left as they are.
        nonfinite: See `clip_norm`, for the whole. The parts must leave it to this.

    >>> import clipcore
    >>> rule = clipcore.partition({"vision": clipcore.clip_norm(1.0)}, clipcore.clip_norm(2.0))
    >>> clipcore.Clipper(rule)({"vision.w": [4.0], "text.w": [4.0]})
    {'vision.w': array([1.]), 'text.w': array([2.])}
    """
    if not isinstance(rules, Mapping) or not rules:
        raise _settings.invalid("partition's rules", rules, "a dict from name patterns to rules")
    patterns = _settings.patterns("each key of partition", list(rules))
    _refuse_hidden_patterns(patterns)
    if default is not None:
        if _DEFAULT in patterns:
            raise ValueError(
                f"partition's pattern {_DEFAULT!r} would share its metrics with the default rule: "
                f"write '{_DEFAULT}.*'"
            )
        if "*" in patterns:
            raise ValueError(
                "partition's pattern '*' leaves no tensor for the default rule: drop one of the two"
            )
        default = _check_part("partition's default", default, nonfinite)
    parts = {p: _check_part(f"partition's part {p!r}", rules[p], nonfinite) for p in patterns}
    return make_rule(
        "partition", _resolve_partition, rules=parts, default=default, nonfinite=nonfinite
    )


def _check_part(label: str, value: Rule | HoldsRule, nonfinite: Nonfinite) -> Rule:
    try:
        rule = extract_rule(value)
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from None
    if resolve_rule(rule).is_monitor:
        raise ValueError(
            f"{label} is a monitor, which watches whole steps: put it around the whole"
        )
    if rule.nonfinite not in ("auto", nonfinite):
        raise ValueError(
            f"{label} has nonfinite={rule.nonfinite!r}, but a NaN or inf concerns the whole step: "
            "set it on the outermost rule instead"
        )
    return rule


def _refuse_hidden_patterns(patterns: tuple[str, ...]) -> None:
    """Raise if an earlier pattern plainly covers a later one. Other cases need the tensors."""
    plain = [pattern for pattern in patterns if "?" not in pattern and "[" not in pattern]
    for index, earlier in enumerate(plain):
        for later in filter(compile_pattern(earlier), plain[index + 1 :]):
            raise ValueError(
                f"partition's pattern {later!r} would get no tensor, because the first match "
                f"counts and {earlier!r} covers it: list the narrower pattern first"
            )


def _resolve_chain(layout: Layout, rules: tuple[Rule, ...]) -> ResolvedRule:
    parts = {str(i): resolve_rule(rule, layout) for i, rule in enumerate(rules)}
    return Combined("chain", layout, parts, is_chain=True)


def _resolve_partition(
    layout: Layout, rules: Mapping[str, Rule], default: Rule | None
) -> ResolvedRule:
    parts = {}
    rest = layout._replace(part=tuple(layout.positions()))
    for pattern, rule in rules.items():
        matched = layout.select("partition", pattern)
        taken, rest = _split_layout(rest, matched, pattern)
        if matched and not taken.part and not taken.elsewhere and layout.unmatched == "raise":
            raise ValueError(
                f"partition's pattern {pattern!r} gets no tensor, because the first match "
                "counts and earlier patterns take all that it matches: list it before them"
            )
        parts[pattern] = resolve_rule(rule, taken)
    if default is not None:
        parts[_DEFAULT] = resolve_rule(default, rest)
    return Combined("partition", layout, parts, is_chain=False)


def _split_layout(layout: Layout, matched: set[int], pattern: str) -> tuple[Layout, Layout]:
    """Return a layout of the tensors that `pattern` takes, here and elsewhere, and of the rest."""
    matches = compile_pattern(pattern)
    taken, rest = (
        layout._replace(
            part=tuple(i for i in layout.positions() if (i in matched) == is_taken),
            elsewhere=tuple(name for name in layout.elsewhere if matches(name) == is_taken),
        )
        for is_taken in (True, False)
    )
    return taken, rest


class Combined(ResolvedRule):
    """Runs its parts one after another, knowing only what every resolved rule says of itself."""

    def __init__(
        self, name: str, layout: Layout, parts: Mapping[str, ResolvedRule], *, is_chain: bool
    ) -> None:
        p = next(iter(parts.values())).norm_type
        has_one_norm = all(is_known_equal(part.norm_type, p) for part in parts.values())
        needs = Needs()
        if not is_chain:
            needs = Needs(layout=True, tensor_norms="partition needs the norm of each part")
        elif not has_one_norm:
            needs = Needs(elements="its parts differ in norm_type, and need a second norm")
        has_limit = is_chain and any(part.has_limit for part in parts.values())
        gauges = ("limit",) if has_limit else ()
        p = p if has_one_norm else 2.0
        super().__init__(
            name, layout, (), needs, scope="global", norm_type=p, gauges=gauges, parts=parts
        )
        writers = [name for name, part in parts.items() if part.parts or not part.needs.skip]
        covers_all = is_chain and has_one_norm and writers and not parts[writers[-1]].exclude
        self._last_writer = writers[-1] if covers_all else None
        """The last part that can change gradients, if the norm that it leaves is the whole's."""
        self._has_plain_parts = has_one_norm and all(
            part.mask is None and not part.needs.skip for part in parts.values()
        )
        """True if each part takes all tensors, and so finds the norm that the one before left."""
        self.is_plain_chain = is_chain and self._has_plain_parts

    def judge(self, inputs: RuleInput, state: State) -> RuleResult:
        parts = {}
        for name, part in self.parts.items():
            if part.needs.skip:
                part_inputs = part.measure(inputs.gradients, inputs.active)
                parts[name] = part_inputs, part.judge(part_inputs, state.parts[name])
        skip = _any_flag(result.skip for _, result in parts.values())
        return RuleResult(inputs.total, skip=skip, parts=parts)

    def apply(self, inputs: RuleInput, state: State) -> RuleResult:
        judged = {} if inputs.verdict is None else inputs.verdict.parts
        parts: dict[str, tuple[RuleInput, RuleResult]] = {}
        results: list[RuleResult] = []
        for name, part in self.parts.items():
            if name in judged and not part.parts:  # A rule that skips does nothing else.
                parts[name] = judged[name]
            else:
                verdict = judged[name][1] if name in judged else None
                part_inputs = self._measure_part(part, inputs, results).replace(verdict=verdict)
                parts[name] = part_inputs, part.apply(part_inputs, state.parts[name])
            results.append(parts[name][1])

        if self._last_writer is None:
            total = inputs.gradients.total(self.mask, self.norm_type)
        else:
            total = parts[self._last_writer][1].total
        limit = None
        if self.has_limit:
            limits = [result.limit for result in results if result.limit is not None]
            limit = functools.reduce(inputs.ops.xp.minimum, limits)
        changed = _any_flag(result.changed for result in results)
        skip = None if inputs.verdict is None else inputs.verdict.skip
        return RuleResult(total, changed, None, limit, skip, parts)

    def _measure_part(
        self, part: ResolvedRule, inputs: RuleInput, earlier: list[RuleResult]
    ) -> RuleInput:
        """Return `part.measure(...)`, from known norms where possible, to save kernel launches."""
        ops, gradients, active = inputs.ops, inputs.gradients, inputs.active
        if not self._has_plain_parts or active.shape != (1,) or ops.ranks.has_stages:
            return part.measure(gradients, active)
        if not earlier:
            return inputs
        if part.parts or not part.needs.update:
            return part.measure(gradients, active)
        norms = inputs.norms
        if not gradients.are_all_unchecked:  # Otherwise a bound has no use for the norms.
            norms = ops.xp.where(active, gradients.norms(None, self.norm_type), 0.0)
        total = earlier[-1].total
        reported = ops.xp.where(active, total, inputs.reported)
        return inputs.replace(norms=norms, total=total, reported=reported)


def _any_flag(flags: Iterable[Array | None]) -> Array | None:
    present = [flag for flag in flags if flag is not None]
    return functools.reduce(operator.or_, present) if present else None
