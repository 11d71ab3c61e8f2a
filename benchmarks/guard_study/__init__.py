"""Trains healthy and failing runs under a guard. docs/evidence.md has the results."""
