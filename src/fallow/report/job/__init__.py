"""The views of one job or watched command."""
