"""Where a clipper's state lives, and what reaches the host: metrics, warnings and events."""
