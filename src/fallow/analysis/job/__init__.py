"""What is known of one job, or of each job."""
