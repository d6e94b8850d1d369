"""Keeping users' text in a CSV file from driving the terminal that shows it."""

import re

# C0 and C1 controls and DEL, but for tabs and line breaks. A carriage return alone would overwrite its line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f](?<!\r(?=\n))")


def printable_csv(text: str) -> str:
    """Escapes control characters, as in `\\x1b`. That adds no quote or comma, so the cells stay intact."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
