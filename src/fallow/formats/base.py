"""What a format must declare, and the file object that its functions receive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fallow.formats.text.files import Content, as_utf8, check_lines
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.slurm.sacct import SAVE_COMMAND

SNIFFED_BYTES = 8192


@dataclass(frozen=True)
class File:
    """`data` is the decompressed content, and `name` is what messages call the file.

    `raw` is the content as it was saved, and `path` is where it can be read again. An archive's member has neither.
    """

    name: str
    data: Content
    options: ReadOptions
    raw: Content = b""
    path: Path | None = None

    @cached_property
    def text(self) -> Content:
        """The content as UTF-8. Raises InputError if the file is empty or binary."""
        text = as_utf8(self.data)
        head = text[:SNIFFED_BYTES]
        if not head.strip() and not text[:].strip():
            raise InputError(f"{self.name} is empty. Save a job log with: {SAVE_COMMAND}")
        if head.count(b"\0") * 10 > len(head):
            advice = "Save it as UTF-8 text or CSV."
            raise InputError(f"{self.name} is binary, or UTF-16 without a byte-order mark. {advice}")
        return text

    @cached_property
    def lines(self) -> Content:
        """`text`, for formats that are read line by line. Raises InputError if a line is too long."""
        check_lines(self.text, self.name)
        return self.text


@dataclass(frozen=True)
class Format:
    """Formats are tried by rising `order`, and the first that `recognises` a file reads it.

    Binary formats take an order below 100, because asking for the `text` of a binary file is an error.
    Those that use `lines` take 200 or more, because JSON may be one very long line.
    """

    order: int
    recognises: Callable[[File], bool]
    read: Callable[[File], History]
