"""A generated cluster, for trying Fallow without a log."""
