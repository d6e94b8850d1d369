"""From raw samples to summaries that are tied to jobs."""
