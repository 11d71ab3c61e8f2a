from clipcore._guard._stats import CORRUPT as CORRUPT  # noqa: F401 FORWARD
from clipcore._guard._stats import NONFINITE as NONFINITE  # noqa: F401 FORWARD
from clipcore._guard._stats import WRITTEN as WRITTEN  # noqa: F401 FORWARD
from clipcore._guard._stats import StepStats as StepStats  # noqa: F401 FORWARD
from clipcore._guard._stats import TensorFlags as Findings  # noqa: F401 FORWARD
