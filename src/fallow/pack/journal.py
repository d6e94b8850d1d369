"""The record of a sweep, from which it resumes. docs/formats.md describes it."""

import os
from bisect import insort
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from fallow.formats.commands import Command
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.input_guards import Versioned, decode_json

FORMAT_VERSION = 1
Outcome = Literal["done", "failed", "interrupted", "crowded", "card_taken", "mps_fault"]
_MAIN = "journal.jsonl"


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a command, written when it ends. Only `done` and `failed` are final.

    `turn` is its last claim on the command, and `call` is shared by the workers that were started together.
    """

    key: str
    command: str
    outcome: Outcome
    exit_status: int
    start: datetime
    run_s: float
    node: str
    gpu_uuid: str
    most_neighbours: int
    memory_peak_mib: int | None
    busy_pct: float | None
    log: str
    turn: int = 0
    call: str = ""


class Journal:
    """Appending from two machines can lose lines, so each file has one writer: `journal.jsonl`, or a worker's own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.attempts, self.damaged_lines = folder, dict[str, list[Attempt]](), 0
        self._read_to, self._own = dict[Path, int](), folder / _MAIN
        self._read_last = dict[Path, bytes]()
        self.refresh()

    def last(self, key: str) -> Attempt | None:
        return self.attempts[key][-1] if key in self.attempts else None

    def log_of(self, command: Command) -> Path:
        """The path of the command's log, which all its attempts share."""
        earlier = self.last(command.key)
        return self.folder / "logs" / (Path(earlier.log).name if earlier else f"{command.line:04}-{command.key}.log")

    def writers(self) -> list[str]:
        """The workers that have a file of their own."""
        return [path.stem.removeprefix("journal-") for path in sorted(self.folder.glob("journal-*.jsonl"))]

    def refresh(self, *workers: str) -> None:
        """Reads new lines, of all files or of these workers'. The main file comes last, since others move into it."""
        with attempting(f"read {self.folder}", "Name another folder with --logs."):
            for path in (*map(self._file_of, workers or self.writers()), self.folder / _MAIN):
                with suppress(FileNotFoundError):
                    self._read(path)

    def begin(self, worker: str | None) -> None:
        """From now on it writes to that worker's file, or without one, to the main file."""
        self._own = self._file_of(worker) if worker else self.folder / _MAIN
        size = self._own.stat().st_size if self._own.exists() else 0
        self.refresh()
        if not size:
            self._append()
        elif size > self._read_to.get(self._own, 0):
            # A kill has torn the last line.
            self._append(b"")

    def add(self, attempt: Attempt) -> None:
        self._append(msgspec.json.encode(attempt))

    def absorb(self, worker: str) -> None:
        """Moves the lines of a worker that has gone into the file that this one writes."""
        with attempting(f"move {(path := self._file_of(worker))} into {self._own}", kind=FallowError):
            present = set(self._own.read_bytes().split(b"\n"))
            if lines := [line for line in path.read_bytes().split(b"\n")[1:-1] if line not in present]:
                self._append(*lines)
            path.unlink()

    def _file_of(self, worker: str) -> Path:
        return self.folder / f"journal-{worker}.jsonl"

    def _read(self, path: Path) -> None:
        """A last line without its end may still be being written. Opening the file anew makes NFS look again."""
        with path.open("rb") as file:
            offset, last = self._read_to.get(path, 0), self._read_last.get(path, b"")
            file.seek(offset - len(last))
            # A worker that was taken for dead, and has woken, begins its file again.
            if file.read(len(last)) != last:
                offset = file.seek(0)
            *lines, rest = file.read().split(b"\n")
            read_to = file.tell() - len(rest)
        self._read_last[path] = lines[-1] + b"\n" if lines else last if offset else b""
        if not offset and (lines or not msgspec.json.encode(Versioned(FORMAT_VERSION)).startswith(rest)):
            _check_header(path, lines.pop(0) if lines else rest)
        self._read_to[path] = read_to
        for line in filter(bytes.strip, lines):
            try:
                attempt = decode_json(line, Attempt)
            except ValueError:
                self.damaged_lines += 1
                continue
            if attempt not in (known := self.attempts.setdefault(attempt.key, [])):
                insort(known, attempt, key=lambda own: own.turn)

    def _append(self, *lines: bytes) -> None:
        with attempting(f"write {self._own}", "Mend that, and run it again.", kind=FallowError):
            with self._own.open("ab") as file:
                header = [] if file.tell() else [msgspec.json.encode(Versioned(FORMAT_VERSION))]
                file.write(b"".join(line + b"\n" for line in (*header, *lines)))
                file.flush()
                os.fsync(file.fileno())
            self._read(self._own)


def _check_header(path: Path, line: bytes) -> None:
    try:
        version = decode_json(line, Versioned).format_version
    except ValueError as error:
        raise InputError(f"{path} is not the journal of a sweep. Name another folder with --logs.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer Fallow. Upgrade, or use another --logs.")
