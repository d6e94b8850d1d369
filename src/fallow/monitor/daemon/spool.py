"""The node's local spool: one file of frames for each segment, until the writer has put it in the store."""

import logging
import os
import secrets
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.samples.records import NS, Gap, Header, Holder, Holding, Record, Ticks
from fallow.system.checksummed_records import framed
from fallow.system.locks import take_lock

OPEN, CLOSED, DAMAGED = ".open", ".spool", ".damaged"
_LOCK = "monitor.lock"
# While the disk is full, about a quarter of an hour of 8 GPUs waits in memory.
_MOST_WAITING_BYTES = 4 << 20
_log = logging.getLogger("fallow.monitor")


def closed_segments(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{CLOSED}"))


class Spool:
    """The spool's folder, locked. Past `most_bytes` the oldest segments go. A full disk only delays the writing."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        self._lock = _locked(folder)
        self._last_alive_ns = self._recover()
        # What waits to be written: bytes, a name to open that file, or None to close the file.
        self._waiting: deque[bytearray | str | None] = deque()
        self._file: IO[bytes] | None = None
        self._header: Header | None = None
        self._until_ns = self._waiting_bytes = self._segment_bytes = 0
        self._lost_since_ns: int | None = None
        # Spans of dropped segments in Unix time: those not yet written as gaps, and by file, those that have been.
        self._untold: list[tuple[int, int]] = []
        self._told: dict[str, list[tuple[int, int]]] = {}
        self._name = ""
        self._failing = False
        self.closed_count = self.dropped_count = 0

    @property
    def segment_is_large(self) -> bool:
        return self._segment_bytes * 4 > self._most_bytes

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Header):
                self._begin(record)
            elif self._waiting_bytes < _MOST_WAITING_BYTES:
                self._add(record)
            else:
                self._lost_since_ns = self._lost_since_ns or self._until_ns
                if isinstance(record, Holder | Holding) and self._waiting_bytes < 2 * _MOST_WAITING_BYTES:
                    self._add(record)
            if isinstance(record, Ticks):
                self._until_ns = record.until_ns
        self._drain()
        if self._untold and self._header:
            for start_ns, end_ns in self._untold:
                self._add(Gap(start_ns - self._header.clock_ns, end_ns - self._header.clock_ns, "the spool was full"))
            self._told.setdefault(self._name, []).extend(self._untold)
            self._untold = []

    def close(self) -> None:
        self.write([])
        self._header = None
        self._waiting.append(None)
        self._drain()
        if self._waiting:
            _log.warning("The samples that were waiting for room in %s are lost.", self.folder)
        os.close(self._lock)

    def _begin(self, header: Header) -> None:
        if self._waiting_bytes >= 2 * _MOST_WAITING_BYTES:
            return
        self._header, self._segment_bytes = header, 0
        self._name = f"{(header.start_ns + header.clock_ns) // 1_000_000:013}-{secrets.token_hex(4)}"
        self._waiting += (None, self._name)
        self._add(header)
        if self._last_alive_ns:
            since_ns = min(self._last_alive_ns - header.clock_ns, header.start_ns)
            self._add(Gap(since_ns, header.start_ns, "the monitor was not running"))
            self._last_alive_ns = None

    def _add(self, record: Record) -> None:
        frame = framed(record)
        if self._waiting and isinstance(last := self._waiting[-1], bytearray):
            last += frame
        else:
            self._waiting.append(bytearray(frame))
        self._waiting_bytes += len(frame)
        self._segment_bytes += len(frame)

    def _drain(self) -> None:
        try:
            while self._waiting:
                item = self._waiting[0]
                if item is None:
                    self._close_file()
                elif isinstance(item, str):
                    path = self.folder / f"{item}{OPEN}"
                    self._file = open(path, "xb", buffering=0, opener=_private)  # noqa: SIM115
                else:
                    assert self._file
                    written = self._file.write(item)
                    self._waiting_bytes -= written
                    if written < len(item):
                        del item[:written]
                        continue
                self._waiting.popleft()
        except OSError as error:
            if not self._failing:
                _log.warning("Cannot write to %s (%s). Samples wait in memory.", self.folder, error.strerror)
            self._failing = True
            with suppress(OSError):
                self.folder.mkdir(0o700, exist_ok=True)
            return
        if self._failing:
            _log.info("Writing to %s again.", self.folder)
            self._failing = False
        if self._lost_since_ns is not None and self._header:
            self._add(Gap(self._lost_since_ns, self._until_ns, "the spool's disk was full"))
            self._lost_since_ns = None

    def _close_file(self) -> None:
        if not self._file:
            return
        path = Path(self._file.name)
        with suppress(FileNotFoundError):
            path.rename(path.with_suffix(CLOSED))
        self._file.close()
        self._file = None
        self.closed_count += 1
        os.utime(self._lock)
        if self._header:
            self._make_room()

    def _make_room(self) -> None:
        """Drop the oldest segments until a quarter of the spool's size is left for the open one."""
        files = []
        for path in (*sorted(self.folder.glob(f"*{DAMAGED}")), *closed_segments(self.folder)):
            with suppress(FileNotFoundError):
                files.append((path, path.stat()))
        excess = sum(found.st_size for _, found in files) - self._most_bytes * 3 // 4
        for path, found in files[:-1]:
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= found.st_size
            self.dropped_count += 1
            _log.warning("The spool is full, so %s was dropped. Is the store out of reach?", path.name)
            if path.suffix == CLOSED and (began := path.name.partition("-")[0]).isdecimal():
                self._untold += [*self._told.pop(path.stem, ()), (int(began) * NS // 1000, found.st_mtime_ns)]

    def _recover(self) -> int | None:
        """Closes what a killed monitor left open. Returns the Unix time at which it last wrote."""
        alive = [os.fstat(self._lock).st_mtime_ns] if os.fstat(self._lock).st_size else []
        for path in self.folder.glob(f"*{OPEN}"):
            alive.append(path.stat().st_mtime_ns)
            path.rename(path.with_suffix(CLOSED))
        with suppress(OSError):
            os.pwrite(self._lock, f"{os.getpid():<10}\n".encode(), 0)
        return max(alive, default=None)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _locked(folder: Path) -> int:
    with attempting(f"use {folder} as the spool", "Name another with --spool."):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The default is under /var/tmp, where anyone could have made the folder or a link first.
        found = folder.lstat()
        if found.st_uid != os.geteuid() or (folder.stat().st_mode & stat.S_IWOTH):
            raise InputError(f"the spool {folder} is not this user's own. Name another folder with --spool.")
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not take_lock(lock, folder, wait=False):
            pid = os.pread(lock, 20, 0).decode(errors="replace").strip()
            raise FallowError(f"a monitor (process {pid}) already uses the spool {folder}. Stop it first.")
    except FallowError:
        os.close(lock)
        raise
    return lock
