"""Trains small real models with every rule. docs/rules.md has the method and the results."""
