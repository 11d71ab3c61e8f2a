"""Bringing a failing run back, as the core's policy decides. Start reading in `_recoverer`."""
