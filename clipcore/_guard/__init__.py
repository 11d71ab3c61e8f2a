"""The part of a guard that all frameworks share. Start reading in `_controller`."""
