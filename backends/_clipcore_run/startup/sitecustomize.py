"""Python imports this at the start of every process under `clipcore run`."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]

# The script may start a Python from another environment, which does not have clipcore.
if sys.version_info >= (3, 11) and importlib.util.find_spec("_clipcore_run"):
    from _clipcore_run._patches import install

    install()

# This file hides any `sitecustomize` that the environment has, so it runs that one too.
if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
    sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
