from clipcore._report._run_warnings import OptaxRun as Run  # noqa: F401 FORWARD
from clipcore._report._run_warnings import OptaxRuns as Runs  # noqa: F401 FORWARD
