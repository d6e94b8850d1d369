"""Things that a reader of the results must be told."""

from dataclasses import dataclass
from typing import Literal

MAX_EXAMPLES = 5


@dataclass(frozen=True)
class Notice:
    """A warning changes how far the results can be trusted; a note says what was assumed or left out.

    `text` holds no name from the log. Names and values go in `source` and `examples`, which anonymising drops.
    """

    level: Literal["warning", "note"]
    text: str
    examples: tuple[str, ...] = ()
    source: str | None = None

    def __str__(self) -> str:
        where = f"{self.source}: " if self.source else ""
        examples = f" ({'; '.join(self.examples)})" if self.examples else ""
        return f"{where}{self.text}{examples}"
