"""What the record says: use, waits and limits. Nothing here is simulated."""
