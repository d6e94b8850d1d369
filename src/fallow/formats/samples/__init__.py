"""Recordings of GPUs."""
