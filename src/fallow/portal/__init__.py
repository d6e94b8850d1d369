"""What the portal knows and who may see it, apart from HTTP. Every answer comes from `queries.py`."""
