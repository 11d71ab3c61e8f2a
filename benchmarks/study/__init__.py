"""Trains small real models with every rule. docs/evidence.md has the method and the results."""
