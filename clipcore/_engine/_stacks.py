from clipcore._engine._layout import NO_STACKED_PART as NO_STACKED_PART  # noqa: F401 FORWARD
from clipcore._engine._layout import Stacks as Stacks  # noqa: F401 FORWARD
from clipcore._engine._layout import check_stacked as checked_stacked  # noqa: F401 FORWARD
from clipcore._engine._layout import slice_names as slice_names  # noqa: F401 FORWARD
