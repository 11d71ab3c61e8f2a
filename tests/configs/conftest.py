"""These tests need packages that only `nox -s configs` installs, which sets the variable."""

import os

collect_ignore_glob = [] if os.environ.get("CONFIGS") else ["*"]
