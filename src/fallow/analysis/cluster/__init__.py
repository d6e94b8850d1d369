"""What a log says about the whole cluster."""
