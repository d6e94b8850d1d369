"""Telling users about their wasteful jobs: whom, what and when. docs/notify.md has the rules."""
