"""Recording one command."""
