from clipcore_torch._params import NamedParameters as NamedParameters  # noqa: F401 FORWARD
from clipcore_torch._params import Parameters as Parameters  # noqa: F401 FORWARD
from clipcore_torch._params import collect_parameters as collect_parameters  # noqa: F401 FORWARD
from clipcore_torch._params import name_parameters as named_by  # noqa: F401 FORWARD
from clipcore_torch._params import get_gradients as gradients_of  # noqa: F401 FORWARD
from clipcore_torch._params import warn_even_if_compiling as warn_when_traced_too  # noqa: F401 FORWARD
