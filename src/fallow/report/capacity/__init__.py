"""The views of `fallow capacity`."""
