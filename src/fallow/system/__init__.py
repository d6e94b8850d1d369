"""Files, locks, text and shells: what touches the operating system, and knows nothing of clusters."""
