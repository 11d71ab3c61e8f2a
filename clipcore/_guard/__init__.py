"""The part of a guard that all frameworks share.

A guard keeps a failing run alive: it limits the learning rate, takes snapshots, and rolls back to
them. Start reading in `_controller`, which runs around each step and calls all the rest.
"""
