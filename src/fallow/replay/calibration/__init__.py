"""Making today's scenario match the record, and grading how well it does."""
