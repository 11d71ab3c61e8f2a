from clipcore_torch._params._setup_checks import refuse_plain_shards as refuse_plain_shards  # noqa: F401 FORWARD
from clipcore_torch._params._setup_checks import warn_of_shared_storage as warn_of_shared_storage  # noqa: F401 FORWARD
from clipcore_torch._params._setup_checks import refuse_unreadable_weights as refuse_unreadable_weights  # noqa: F401 FORWARD
from clipcore_torch._params._setup_checks import find_engine as find_engine  # noqa: F401 FORWARD
from clipcore_torch._params._setup_checks import refuse_engines_optimizer as refuse_engines_optimizer  # noqa: F401 FORWARD
from clipcore_torch._params._setup_checks import refuse_step_on_a_partition as refuse_step_on_a_partition  # noqa: F401 FORWARD
