"""Trains healthy and failing runs under a guard. docs/guard.md has the method and the results."""
