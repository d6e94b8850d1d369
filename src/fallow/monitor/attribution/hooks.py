"""What the optional prolog and epilog leave for the monitor: one small file for each start and end of a job."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fallow.probes.proc_stat import read_small
from fallow.probes.processes import text

_SUFFIX = ".job"


@dataclass(frozen=True)
class Note:
    """`fields` are Slurm's variables, by name. `unix_ns` is when the hook ran."""

    file: str
    unix_ns: int
    fields: dict[str, str]

    @property
    def gpus(self) -> set[str]:
        return set(self.fields.get("SLURM_JOB_GPUS", "").split(",")) - {""}

    @property
    def is_start(self) -> bool:
        return self.fields.get("SLURM_SCRIPT_CONTEXT") == "prolog_slurmd"


class Hooks:
    """The folder of the hooks' notes. A job's files stay while it runs, so that a restarted monitor finds them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()

    def new_notes(self) -> list[Note]:
        """The notes not seen before, in the order in which they were written."""
        try:
            names = {name for name in os.listdir(self._folder) if name.endswith(_SUFFIX)}  # noqa: PTH208
        except OSError:
            return []
        self._seen &= names
        notes = []
        for name in names - self._seen:
            *lines, last = text(read_small(f"{self._folder}/{name}") or b"").rstrip("\n").split("\n")
            # Without its last line, the file is still being written.
            if last == "end":
                with suppress(OSError):
                    fields = {key: value for line in lines for key, _, value in [line.partition("=")] if value}
                    notes.append(Note(name, (self._folder / name).stat().st_mtime_ns, fields))
                    self._seen.add(name)
        return sorted(notes, key=lambda note: (note.unix_ns, not note.is_start))

    def discard(self, note: Note) -> None:
        with suppress(OSError):
            (self._folder / note.file).unlink()
