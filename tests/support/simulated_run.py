"""A guarded run without tensors, for tests of the guard's core."""

import math

import numpy as np

from clipcore import Recovery
from clipcore._engine._diagnostics import WarnsOnce
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._controller import Controller
from clipcore._guard._log import GuardLog
from clipcore._guard._nan_origin import Origin
from clipcore._guard._settings import GuardSettings
from clipcore._guard._stats import NormSummaries, NormSummary, StepStats, TensorFlags


class SimulatedRun(Backend):
    """A run whose weights are one number, the damage, which adds to a loss that falls to 1.

    Attributes:
        factor: The factor that the guard has set on the learning rate.
        snapshot_steps: The steps at which the guard has taken snapshots.
        size: How many bytes a snapshot claims to need.
        is_late: True if the controller gets each step's stats one step late.
    """

    missing_state_effect = ""

    def __init__(self, settings=None, seed=0, noise=0.02, is_late=False, log=None, limits_lr=False):
        self.log = log or GuardLog()
        self.rng = np.random.default_rng(seed)
        self.noise, self.is_late = noise, is_late
        self.steps, self.damage, self.factor = 0, 0.0, 1.0
        self.snapshot_steps, self.size, self.has_free_memory = [], 0, True
        self.write_flags = TensorFlags.NONE
        settings = GuardSettings(settings or Recovery(), limits_lr)
        self.controller = Controller(self, settings, self.log, WarnsOnce(), lambda: None)

    def train(self, steps, data=0.0, lr=1.0, norm=1.0, change=0.01, adds=0.0, **stats):
        """Take some steps. `data`, `lr` and `norm` may be functions of the step.

        Args:
            data: What the data adds to the loss.
            change: How far each update moves the weights.
            adds: What each update adds to the damage.
            stats: Any fields of `StepStats` to override.
        """
        for _ in range(steps):
            self.controller.before_step()
            self.steps += 1
            loss = value_at(data, self.steps) + self.damage
            loss += 1 + 2 * math.exp(-self.steps / 15) + self.noise * self.rng.normal()
            is_nonfinite = not math.isfinite(loss)
            self.stats = StepStats(
                self.steps,
                loss,
                skipped_steps=is_nonfinite,
                has_nonfinite_gradients=is_nonfinite,
                norm=value_at(norm, self.steps),
                lr=value_at(lr, self.steps),
                weight_change=0.0 if is_nonfinite else change,
            )._replace(**stats)
            if not is_nonfinite:
                self.damage += adds
            self.controller.after_step(can_wait=not self.is_late)
        return self

    def harm(self, damage, steps=40, **options):
        """Do the damage in one abnormal update, and then take some ordinary steps."""
        return self.train(1, change=1.0, adds=damage, **options).train(steps, **options)

    def write(self, damage):
        """Set the weights between two steps, as a user would."""
        self.damage, self.write_flags = damage, TensorFlags.WEIGHTS_WRITTEN
        return self

    def events(self, action="rolled_back"):
        return self.log.record.find_events(action)

    # The rest implements `Backend`.

    def loss_advice(self):
        return ""

    def clock(self):
        return self.steps

    step = clock

    def send_stats(self, local_flags):
        stats = self.stats._replace(flags=self.stats.flags | local_flags | self.inspect())
        return PendingStats(lambda: stats, lambda *_: Origin())

    def inspect(self):
        flags, self.write_flags = self.write_flags, TensorFlags.NONE
        return flags if math.isfinite(self.damage) else flags | TensorFlags.NONFINITE_WEIGHTS

    def combine_flags(self, local_flags):
        return local_flags

    def max_over_ranks(self, value):
        return value

    def ranks_on_host(self):
        return 1

    def summarize_norms(self):
        return lambda: NormSummaries(NormSummary(0, 1.0), NormSummary(0, 1.0))

    def measure_weights(self, *, wants_samples):
        return list

    def has_float16_state(self):
        return False

    def allocate(self, size):
        return [range(size)]

    def prepare_snapshot(self, *, has_optimizer_state):
        def copy_to(memory):
            if not self.has_free_memory:
                raise MemoryError("none is left")
            self.snapshot_steps.append(self.steps)
            return [self.damage], self.summarize_norms()

        return PreparedSnapshot(self.size, copy_to)

    def restore(self, contents, *, only_corrupt):
        (self.damage,) = contents

    def accept(self):
        pass

    def set_lr_factor(self, factor):
        self.factor = factor


def value_at(schedule, step):
    """Return the value at a step, of either a function of the step or a constant."""
    return schedule(step) if callable(schedule) else schedule
