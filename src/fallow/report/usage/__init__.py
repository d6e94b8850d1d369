"""Views of `fallow usage`."""
