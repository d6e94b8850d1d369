"""The report's own charts and sentences."""
