from clipcore._ops._kernels import Storage as Storage  # noqa: F401 FORWARD
from clipcore._ops._kernels import safe_norm as careful_norm  # noqa: F401 FORWARD
from clipcore._ops._kernels import multiply as product  # noqa: F401 FORWARD
