"""PyTorch's side of the core's `Rest`: it sets each step's watchlist, and reads what that found."""

from clipcore._adapter import Rest, Signs, Watchlist, may_rest
from clipcore_torch._compute._transfer import OnTheirWay
from clipcore_torch._params._tensors import StepTensors
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import Runtime


class Resting:
    def __init__(self, runtime: Runtime, trained: Trained) -> None:
        self._runtime = runtime
        self._trained = trained
        self._rest = Rest()
        self._unread: tuple[Watchlist, OnTheirWay] | None = None

    def begin(self, tensors: StepTensors, *, is_all_well: bool) -> None:
        runtime = self._runtime
        ranks = tensors.ops.ranks
        rates = self._trained.rates_on_the_host()
        runtime.watchlist = runtime.uses = None
        # Pipeline stages share a collective in each bound, and would rest at different steps.
        if not (is_all_well and rates and may_rest(runtime.bound_rule)) or ranks.has_stages:
            self.wake()
        elif ranks.has_shards:  # Which gradients are None may differ between the ranks.
            runtime.watchlist = self._rest.watchlist(
                rates, [p.requires_grad for p in tensors.owners]
            )
        else:
            runtime.watchlist = self._rest.watchlist(rates, [g is not None for g in tensors.grads])

    def end(self, late: Signs | None) -> None:
        """Send this step's uses on their way, and take note of the last step's."""
        runtime = self._runtime
        earlier = self._unread
        self._unread = None
        if runtime.watchlist is not None and runtime.uses is not None:
            self._unread = runtime.watchlist, OnTheirWay([runtime.uses])
        runtime.watchlist = runtime.uses = None
        if earlier is not None:
            self._rest.observe(earlier[0], *earlier[1].read())
        if late is not None:
            self._rest.wake_after_trouble(late)

    def wake(self) -> None:
        self._rest.wake()
        self._runtime.watchlist = None
