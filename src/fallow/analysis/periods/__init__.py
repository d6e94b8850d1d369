"""Repeating phases in what jobs do. docs/findings.md describes the method."""
