"""The record of a sweep, from which it resumes. docs/formats.md describes it."""

import os
import time
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from fallow.formats.commands import Command
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.input_guards import Versioned, decode_json
from fallow.system.locks import take_lock

FORMAT_VERSION = 1
Outcome = Literal["done", "failed", "interrupted", "crowded", "card_taken", "mps_fault"]
_WAIT_FOR_LOCK_S = 3


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a command, written when it ends. Only `done` and `failed` are final."""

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


class Journal:
    """`lock` is held for as long as any process has it open."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "journal.jsonl"
        self.attempts: dict[str, list[Attempt]] = {}
        self.damaged_lines = 0
        with attempting(f"write to {folder}", "Name another folder with --logs."):
            (folder / "logs").mkdir(parents=True, exist_ok=True)
            self.lock = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._take_lock()
            self._read()
        except BaseException:
            self.close()
            raise

    def log_of(self, command: Command) -> Path:
        """The path of the command's log, which all its attempts share."""
        earlier = self.attempts.get(command.key)
        name = Path(earlier[-1].log).name if earlier else f"{command.line:04}-{command.key}.log"
        return self.folder / "logs" / name

    def add(self, attempt: Attempt) -> None:
        self._append(msgspec.json.encode(attempt))
        self.attempts.setdefault(attempt.key, []).append(attempt)

    def close(self) -> None:
        os.close(self.lock)

    def _take_lock(self) -> None:
        deadline = time.monotonic() + _WAIT_FOR_LOCK_S
        while not take_lock(self.lock, self.folder, wait=False, required=False):
            if time.monotonic() > deadline:
                raise InputError(f"another `fallow pack` is at work in {self.folder}. Wait for it.")
            time.sleep(0.1)

    def _read(self) -> None:
        with os.fdopen(os.dup(self.lock), "rb") as file:
            data = file.read()
        if not data:
            return self._append(msgspec.json.encode(Versioned(FORMAT_VERSION)))
        header, *lines = data.splitlines()
        try:
            version = decode_json(header, Versioned).format_version
        except ValueError as error:
            raise InputError(f"{self._path} is not the journal of a sweep. Name another folder with --logs.") from error
        if version > FORMAT_VERSION:
            raise InputError(f"{self._path} has format {version}, from a newer Fallow. Upgrade, or use another --logs.")
        for line in filter(bytes.strip, lines):
            try:
                attempt = decode_json(line, Attempt)
                self.attempts.setdefault(attempt.key, []).append(attempt)
            except ValueError:
                self.damaged_lines += 1
        return None if data.endswith(b"\n") else self._append(b"")

    def _append(self, line: bytes) -> None:
        data = line + b"\n"
        with attempting(f"write {self._path}", "Mend that, and run it again.", kind=FallowError):
            while data:
                data = data[os.write(self.lock, data) :]
            os.fsync(self.lock)
