"""The views of replays and recommendations."""
