"""When a guard takes a snapshot, trusts it and goes back to it. Start reading in `_policy`."""
