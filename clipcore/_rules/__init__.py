"""The rules, a family to a file: each rule's public preset, and the class that implements it."""
