from clipcore._report._evidence import RECENT_NORMS as RECENT  # noqa: F401 FORWARD
from clipcore._report._evidence import SPIKE_FACTOR as SPIKE  # noqa: F401 FORWARD
from clipcore._report._evidence import NormSeries as Norms  # noqa: F401 FORWARD
from clipcore._report._evidence import shorten_step_names as for_a_list  # noqa: F401 FORWARD
