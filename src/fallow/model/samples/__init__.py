"""Measurements of GPUs and hosts."""
