"""The `clipcore` command."""
