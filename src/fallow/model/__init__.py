"""Schemas, units and errors that every layer shares."""
