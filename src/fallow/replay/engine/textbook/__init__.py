"""The engine of the textbook policies."""
