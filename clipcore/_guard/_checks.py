from clipcore._guard._run_checks import SAMPLE_SIZE as SAMPLE_SIZE  # noqa: F401 FORWARD
from clipcore._guard._run_checks import LossScaleCheck as LossScaleCheck  # noqa: F401 FORWARD
from clipcore._guard._stats import WeightStats as WeightStats  # noqa: F401 FORWARD
