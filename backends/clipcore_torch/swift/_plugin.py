"""The file that ms-swift runs. Its checkpoints hold this path, so the file must not move.

The file has a folder of its own because ms-swift puts that first on `sys.path`, where this
package's `transformers.py` would hide the real one.
"""

import os
from typing import Any

import yaml
from swift.callbacks import callbacks_map

from clipcore_torch.transformers import GuardCallback, guard_from_config

_VARIABLE = "CLIPCORE_GUARD"


def _guard(args: Any = None, trainer: Any = None) -> GuardCallback:
    try:
        settings = yaml.safe_load(os.environ.get(_VARIABLE, ""))
    except yaml.YAMLError as error:
        raise ValueError(f"{_VARIABLE} is not valid YAML: {error}") from None
    return guard_from_config(settings, _VARIABLE)


_guard()  # A mistake in the settings should raise before the model loads.
callbacks_map["clipcore_guard"] = _guard
