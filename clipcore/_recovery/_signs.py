"""What an adapter saw in one step, and what the policy and the user are told of it."""

from typing import Any, NamedTuple, TypeAlias

from clipcore._engine._notices import Notices
from clipcore._recovery._policy import Reading

Value: TypeAlias = Any
"""A number, or a tensor with one element."""


class Signs(NamedTuple):
    """What one rank saw in one step. A flag is 1 or 0, and all are summed over the ranks."""

    loss_total: Value = 0.0
    loss_count: Value = 0.0
    has_bad_gradients: Value = 0.0
    has_bad_update: Value = 0.0
    was_dropped: Value = 0.0
    was_skipped: Value = 0.0
    was_bounded: Value = 0.0
    norm: Value = 0.0
    clipped_norm: Value = 0.0
    update_ratio: Value = 0.0
    has_leapt: Value = 0.0
    has_damaged_snapshot: Value = 0.0
    has_bad_moments: Value = 0.0
    """It is set on the host, once a bad step has been traced to them."""
    has_ruined_buffers: Value = 0.0
    copy_failed: Value = 0.0
    rate: Value = 0.0
    share_far_over: Value = 0.0
    ranks: Value = 1.0

    def reading(self) -> Reading:
        """Of signs that are on the host."""
        is_optimizers_fault = self.has_bad_update and not self.has_bad_gradients
        is_optimizers_fault = is_optimizers_fault or self.has_bad_moments
        return Reading(
            float(self.loss_total / self.loss_count) if self.loss_count else None,
            bool(self.has_bad_gradients),
            bool(self.has_leapt or self.has_damaged_snapshot or is_optimizers_fault),
            bool(self.copy_failed),
            float(self.rate / self.ranks),
            float(self.share_far_over / self.ranks),
        )

    def tell(self, notices: Notices, way_to_pass_the_loss: str) -> None:
        """Of signs that are on the host."""
        if self.has_ruined_buffers:
            notices.warn_once(
                "buffers",
                "a batch left NaN, inf or huge values in the model's buffers, such as batch norm's "
                "statistics, so the guard put them back: look for bad data",
            )
        if not self.loss_count:
            notices.warn_once(
                "no loss",
                "the guard sees no loss, so it goes back only after NaN or inf, and not when the "
                f"loss rises: {way_to_pass_the_loss}",
            )
