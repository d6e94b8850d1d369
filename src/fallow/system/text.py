"""A file's bytes as text."""

import webencodings


def as_text(data: bytes, errors: str = "strict") -> str:
    """Decodes as UTF-8, unless a byte-order mark says UTF-16."""
    return str(webencodings.decode(data, "utf-8", errors)[0])
