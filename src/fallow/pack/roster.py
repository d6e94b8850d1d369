"""The workers of a sweep, and which of them are alive. It needs neither locks between machines nor their clocks."""

import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from fallow.model.errors import attempting
from fallow.probes.proc_stat import read_small
from fallow.system.locks import take_lock

BEAT_S, DEAD_AFTER_S = 5, 120


class _Card(msgspec.Struct):
    """`kernel` is empty if the worker holds no lock on its file."""

    job: str
    kernel: str


class Sign(NamedTuple):
    """Of a living worker: its Slurm job, and its last heartbeat."""

    job: str
    beat_ns: int


class Roster:
    """This worker's entry. It counts as alive on this machine for as long as any process has `lock` open."""

    def __init__(self, folder: Path, job: str) -> None:
        self.name, self.job, self.folder = secrets.token_hex(8), job, folder / "workers"
        self._beat_ns, self._patient_until = 0, 0.0
        with attempting(f"write to {folder}", "Name another folder with --logs."):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = os.open(self.folder / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            is_locked = take_lock(self.lock, self.folder, wait=False, required=False) and self._is_locked(self.name)
            self._card = msgspec.json.encode(_Card(job, this_kernel() if is_locked else ""))
            self._beat()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._thread.start()

    def sign_of(self, worker: str) -> Sign | None:
        """None if it has gone. Both heartbeats' times are by the file server's clock."""
        try:
            with (self.folder / worker).open("rb") as file:
                beat_ns, content = os.fstat(file.fileno()).st_mtime_ns, file.read()
        except FileNotFoundError:
            return None
        try:
            card = msgspec.json.decode(content, type=_Card)
        except ValueError:
            card = _Card("", "")
        if card.kernel and card.kernel == this_kernel():
            is_alive = self._is_locked(worker)
        else:
            # After a pause of the whole job or of the file system, the others get time to be heard again.
            is_alive = self._beat_ns - beat_ns < DEAD_AFTER_S * 1e9 or time.monotonic() < self._patient_until
        return Sign(card.job, beat_ns) if is_alive else None

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        with suppress(OSError):
            (self.folder / self.name).unlink()
        os.close(self.lock)

    def _is_locked(self, worker: str) -> bool:
        with suppress(FileNotFoundError), (self.folder / worker).open("r+b") as file:
            return not take_lock(file, self.folder, wait=False, required=False)
        return False

    def _beat(self) -> None:
        os.pwrite(self.lock, self._card, 0)
        os.fsync(self.lock)
        beat_ns = os.fstat(self.lock).st_mtime_ns
        if self._beat_ns and beat_ns - self._beat_ns > 3 * BEAT_S * 1e9:
            self._patient_until = time.monotonic() + 3 * BEAT_S
        self._beat_ns = beat_ns

    def _keep_beating(self) -> None:
        while not self._stopped.wait(BEAT_S):
            with suppress(OSError):
                self._beat()


def this_kernel() -> str:
    return (read_small("/proc/sys/kernel/random/boot_id") or b"").decode().strip()
