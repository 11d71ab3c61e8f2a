from clipcore._guard._stats import NormSummaries as Extents  # noqa: F401 FORWARD
from clipcore._guard._stats import NormSummary as Extent  # noqa: F401 FORWARD
