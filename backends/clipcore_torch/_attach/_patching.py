from clipcore_torch._attach._internals import Undo as Undo  # noqa: F401 FORWARD
from clipcore_torch._attach._internals import undo_all as undo_all  # noqa: F401 FORWARD
