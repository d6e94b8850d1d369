"""A site's hardware, settings and limits."""
