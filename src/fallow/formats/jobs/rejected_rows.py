"""Tracking the rows of a source that were rejected or skipped, so that none vanishes silently."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from fallow.model.errors import InputError
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import counted


@dataclass
class RejectedRows:
    """Collects one source's notices. `place` is what row numbers count: lines of text, or Parquet or JSON rows."""

    source: str
    place: str = "line"
    _rejected: int = 0
    _reasons: list[tuple[int, str]] = field(default_factory=list)
    _lines_by_fate: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    _notices: list[Notice] = field(default_factory=list)
    _tallies: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)

    def reject(self, reasons: Iterable[tuple[int, str]], count: int = 1) -> None:
        """Count `count` rows, of which `reasons` explains at least the first few."""
        self._rejected += count
        self._reasons = sorted([*self._reasons, *reasons])[:MAX_EXAMPLES]

    def mention(self, line: int, fate: str) -> None:
        """Record a line that is neither a job nor an error. `fate` completes the sentence "3 lines ..."."""
        self._lines_by_fate[fate].append(line)

    def tally(self, level: Literal["warning", "note"], text: str, count: int, noun: str, *examples: str) -> None:
        """Add `count` to the notice `text`, which has {} for the total over all slices of a long log."""
        at, earlier = self._tallies.get((text, noun), (len(self._notices), 0))
        self._tallies[text, noun] = at, earlier + count
        shown = (*(self._notices[at].examples if earlier else ()), *examples)[:MAX_EXAMPLES]
        self._notices[at : at + 1] = [Notice(level, text.format(counted(earlier + count, noun)), shown, self.source)]

    def note(self, text: str, *examples: str) -> None:
        self._notices.append(Notice("note", text, examples, self.source))

    def warn(self, text: str, *examples: str) -> None:
        self._notices.append(Notice("warning", text, examples, self.source))

    def error(self, text: str, line: int | None = None) -> InputError:
        return InputError(f"{self.source}{f', {self.place} {line}' if line else ''}: {text}")

    def close(self, jobs: int) -> tuple[Notice, ...]:
        """All notices. Fails if rows were rejected and none was read."""
        reasons = tuple(f"{self.place} {line}: {reason}" for line, reason in self._reasons)
        if self._rejected and not jobs:
            raise self.error(f"none of its {counted(self._rejected, 'row')} could be read ({'; '.join(reasons)}).")
        notices = list(dict.fromkeys(self._notices))
        if self._rejected:
            text = f"Rejected {counted(self._rejected, 'row')} that could not be read; {jobs:,} were read."
            notices.insert(0, Notice("warning", text, reasons, self.source))
        for fate, lines in self._lines_by_fate.items():
            examples = tuple(f"{self.place} {line}" for line in sorted(lines)[:MAX_EXAMPLES])
            notices.append(Notice("note", f"{counted(len(lines), self.place)} {fate}.", examples, self.source))
        return tuple(notices)
