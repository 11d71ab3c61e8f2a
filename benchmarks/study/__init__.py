"""Trains small real models with every rule. docs/study.md has the method and the results."""
