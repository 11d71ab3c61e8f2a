"""Rules made of rules. They know nothing of their parts but what every bound rule says."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from clipcore import _settings
from clipcore._engine._layout import Layout, matcher
from clipcore._engine._resolved_rule import Applied, Measured, Needs, ResolvedRule
from clipcore._engine._state import State
from clipcore._numerics import is_same
from clipcore._rules._rule import HoldsRule, Rule, common_settings, preset, rule_in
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
        nonfinite: As in `clip_norm`, for the whole. The parts must leave it to this.

    >>> import clipcore
    >>> rule = clipcore.chain(clipcore.clip_norm(2.0), clipcore.skip_above(100.0))
    >>> clipcore.replay(rule, [1.0, 8.0, 500.0]).clipped_norm.tolist()
    [1.0, 2.0, 0.0]
    """
    common = common_settings((), nonfinite)
    if not rules:
        raise ValueError("chain needs at least one rule; no_op() is the rule that does nothing")
    if isinstance(rules[0], (list, tuple)) and not isinstance(rules[0], HoldsRule):
        raise TypeError("chain takes its rules one by one: write chain(*rules)")
    parts = (_checked_part(f"chain's part {i}", rule, nonfinite) for i, rule in enumerate(rules))
    return Chain(tuple(parts), **common)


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
        nonfinite: As in `clip_norm`, for the whole. The parts must leave it to this.

    >>> import clipcore
    >>> rule = clipcore.partition({"vision": clipcore.clip_norm(1.0)}, clipcore.clip_norm(2.0))
    >>> clipcore.Clipper(rule)({"vision.w": [4.0], "text.w": [4.0]})
    {'vision.w': array([1.]), 'text.w': array([2.])}
    """
    common = common_settings((), nonfinite)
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
        default = _checked_part("partition's default", default, nonfinite)
    parts = ((p, _checked_part(f"partition's part {p!r}", rules[p], nonfinite)) for p in patterns)
    return Partition(tuple(parts), default, **common)


def _checked_part(label: str, given: Rule | HoldsRule, nonfinite: Nonfinite) -> Rule:
    try:
        rule = rule_in(given)
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from None
    if rule._unbound().is_monitor:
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
    """Catch what the patterns alone show. The rest comes out when the tensors are known."""
    plain = [pattern for pattern in patterns if "?" not in pattern and "[" not in pattern]
    for index, earlier in enumerate(plain):
        for later in filter(matcher(earlier), plain[index + 1 :]):
            raise ValueError(
                f"partition's pattern {later!r} would get no tensor, because the first match "
                f"counts and {earlier!r} covers it: list the narrower pattern first"
            )


@dataclass(frozen=True, repr=False)
class Chain(Rule):
    rules: tuple[Rule, ...]

    _name: ClassVar[str] = "chain"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        parts = {str(i): rule._resolve(layout) for i, rule in enumerate(self.rules)}
        return Combined(self._name, layout, Needs(), parts, parts_overlap=True)

    def _call(self) -> tuple[str, dict[str, Any]]:
        return self._name, {"rules": self.rules, "nonfinite": self.nonfinite}


@dataclass(frozen=True, repr=False)
class Partition(Rule):
    rules: tuple[tuple[str, Rule], ...]
    default: Rule | None

    _name: ClassVar[str] = "partition"

    def _resolve(self, layout: Layout) -> ResolvedRule:
        parts = {}
        rest = layout._replace(part=tuple(layout.positions()))
        for pattern, rule in self.rules:
            matched = layout.select("partition", pattern)
            own, rest = _split(rest, matched, pattern)
            if matched and not own.part and not own.elsewhere and layout.unmatched == "raise":
                raise ValueError(
                    f"partition's pattern {pattern!r} gets no tensor, because the first match "
                    "counts and earlier patterns take all that it matches"
                    ": list it before them"
                )
            parts[pattern] = rule._resolve(own)
        if self.default is not None:
            parts[_DEFAULT] = self.default._resolve(rest)
        needs = Needs(layout=True, tensor_norms="partition needs the norm of each part")
        return Combined(self._name, layout, needs, parts, parts_overlap=False)

    def _call(self) -> tuple[str, dict[str, Any]]:
        settings = {"rules": dict(self.rules), "default": self.default}
        return self._name, {**settings, "nonfinite": self.nonfinite}


def _split(layout: Layout, matched: set[int], pattern: str) -> tuple[Layout, Layout]:
    """The tensors that `pattern` takes, here and elsewhere, and the rest."""
    matches = matcher(pattern)
    own, rest = (
        layout._replace(
            part=tuple(i for i in layout.positions() if (i in matched) == is_taken),
            elsewhere=tuple(name for name in layout.elsewhere if matches(name) == is_taken),
        )
        for is_taken in (True, False)
    )
    return own, rest


class Combined(ResolvedRule):
    """Runs its parts one after another. A chain and a partition differ only in what they bind."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        needs: Needs,
        parts: Mapping[str, ResolvedRule],
        *,
        parts_overlap: bool,
    ) -> None:
        first = next(iter(parts.values()))
        is_one_norm = all(is_same(part.norm_type, first.norm_type) for part in parts.values())
        if not is_one_norm and parts_overlap:
            needs = needs._replace(elements="its parts differ in norm_type, and need a second norm")
        has_limit = parts_overlap and any(part.has_limit for part in parts.values())
        super().__init__(
            name,
            layout,
            (),
            needs,
            scope="global",
            norm_type=first.norm_type if is_one_norm else 2.0,
            readings=("limit",) if has_limit else (),
            parts=parts,
        )
        # Where the last part to change anything covers the whole, it knows the norm that is left.
        writers = [name for name, part in parts.items() if part.parts or not part.needs.skip]
        is_known = parts_overlap and is_one_norm and writers and not parts[writers[-1]].exclude
        self._knows_total = writers[-1] if is_known else None
        self._has_plain_parts = is_one_norm and all(
            part.chosen is None and not part.needs.skip for part in parts.values()
        )
        """Whether each takes all tensors, and so finds the norm that the one before it left."""
        self.is_plain_chain = parts_overlap and self._has_plain_parts

    def judge(self, seen: Measured, state: State) -> Applied:
        parts = {}
        for name, part in self.parts.items():
            if part.needs.skip:
                own = part.measure(seen.gradients, seen.active)
                parts[name] = own, part.judge(own, state.parts[name])
        return Applied(seen.total, skip=_either(a.skip for _, a in parts.values()), parts=parts)

    def apply(self, seen: Measured, state: State) -> Applied:
        judged = {} if seen.verdict is None else seen.verdict.parts
        parts: dict[str, tuple[Measured, Applied]] = {}
        for name, part in self.parts.items():
            if name in judged and not part.parts:
                parts[name] = judged[name]
            else:
                verdict = judged[name][1] if name in judged else None
                own = self._measured_for(name, seen, parts)._replace(verdict=verdict)
                parts[name] = own, part.apply(own, state.parts[name])

        done = [applied for _, applied in parts.values()]
        if self._knows_total is None:
            total = seen.gradients.total(self.chosen, self.norm_type)
        else:
            total = parts[self._knows_total][1].total
        limit = None
        if self.has_limit:
            limits = [applied.limit for applied in done if applied.limit is not None]
            limit = functools.reduce(seen.ops.xp.minimum, limits)
        skip = None if seen.verdict is None else seen.verdict.skip
        return Applied(
            total, _either(applied.changed for applied in done), None, limit, skip, parts
        )

    def _measured_for(
        self, name: str, seen: Measured, earlier: Mapping[str, tuple[Measured, Applied]]
    ) -> Measured:
        """As the part would measure. Norms that are known already save time and launches."""
        part = self.parts[name]
        if not self._has_plain_parts or seen.active.shape != (1,) or seen.ops.ranks.has_stages:
            return part.measure(seen.gradients, seen.active)
        if not earlier:
            return seen
        if part.parts or not part.needs.update:
            return part.measure(seen.gradients, seen.active)
        ops = seen.ops
        norms = seen.norms
        if not seen.gradients.are_all_unchecked:  # Or the bound has no use for them.
            norms = ops.xp.where(seen.active, seen.gradients.norms(None, self.norm_type), 0.0)
        total = [*earlier.values()][-1][1].total
        reported = ops.xp.where(seen.active, total, seen.reported)
        return seen._replace(norms=norms, total=total, reported=reported)


def _either(flags: Iterable[Array | None]) -> Array | None:
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(operator.or_, given) if given else None
