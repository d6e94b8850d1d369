"""Users' text: decoding a file's bytes, and keeping text from driving the terminal that shows it."""

import re

import webencodings

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# C0 and C1 controls and DEL, but for tabs and line breaks. A carriage return alone would overwrite its line.
_CONTROL_IN_CSV = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f](?<!\r(?=\n))")


def as_text(data: bytes, errors: str = "strict") -> str:
    """Decodes as UTF-8, unless a byte-order mark says UTF-16."""
    return str(webencodings.decode(data, "utf-8", errors)[0])


def printable(text: str, controls: re.Pattern[str] = _CONTROL) -> str:
    """Escapes control characters, as in `\\x1b`."""
    return controls.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_csv(text: str) -> str:
    """The escapes add no quote or comma, so the cells stay intact."""
    return printable(text, _CONTROL_IN_CSV)
