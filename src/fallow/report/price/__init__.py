"""The views of prices."""
