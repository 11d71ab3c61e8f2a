from clipcore._report._run_warnings import Diagnosis as Diagnosis  # noqa: F401 FORWARD
from clipcore._report._run_warnings import DueChecks as DueChecks  # noqa: F401 FORWARD
