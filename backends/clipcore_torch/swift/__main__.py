"""Prints the plugin's path, for `--external_plugins`."""

from pathlib import Path

print(Path(__file__).with_name("_plugin.py"))
