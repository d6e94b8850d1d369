"""From bytes to columns of text, and from those to numbers and times."""
