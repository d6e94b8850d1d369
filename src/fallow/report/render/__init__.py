"""Results as JSON, CSV and text, and figures as people read them."""
