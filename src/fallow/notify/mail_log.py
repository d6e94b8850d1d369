"""The record of what was mailed and cancelled, which keeps anything from happening twice."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Literal

import msgspec

from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.input_guards import decode_json
from fallow.system.locks import take_lock

FORMAT_VERSION = 1
Kind = Literal["digest", "warning", "scancel", "cancelled"]


class RunKey(msgspec.Struct, frozen=True):
    job_id: str
    start: datetime


class Seen(msgspec.Struct, frozen=True):
    """The time up to which a run had samples when its warning was sent."""

    run: RunKey
    until: datetime


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the log. A later entry with the same `id` replaces it. `scancel` is the act, `cancelled` its mail.

    `begun` is written before a mail is handed over, so one whose fate is unknown is never sent again. A `scancel`
    is `refused` once it is known that it did not end the job.
    """

    format_version: int
    id: str
    kind: Kind
    status: Literal["begun", "done", "refused"]
    time: datetime
    user: str
    runs: tuple[RunKey, ...]
    address: str | None = None
    idle_s: float | None = None
    cancel_after_s: float | None = None
    seen: tuple[Seen, ...] = ()


class MailLog:
    def __init__(self, content: bytes, path: Path | None, file: IO[bytes] | None = None) -> None:
        self._path, self._file = path, file
        self._entries: dict[str, Entry] = {}
        # A last line without a newline is ignored: a run was killed while writing it, before acting on it.
        for number, line in enumerate(content.split(b"\n")[:-1], 1):
            if line.strip():
                entry = self._decode(line, number)
                self._entries[entry.id] = entry

    def of_kind(self, kind: Kind) -> list[Entry]:
        """The entries of this kind, oldest first, without those that were refused."""
        return [entry for entry in self._entries.values() if entry.kind == kind and entry.status != "refused"]

    def add(self, entry: Entry) -> None:
        assert self._file
        with attempting(f"write {self._path}", "Nothing more was sent.", kind=FallowError):
            self._file.write(msgspec.json.encode(entry) + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        self._entries[entry.id] = entry

    def settle(self, entry: Entry, status: Literal["done", "refused"], time: datetime) -> None:
        self.add(msgspec.structs.replace(entry, status=status, time=time))

    def _decode(self, line: bytes, number: int) -> Entry:
        try:
            if (version := decode_json(line, dict).get("format_version", 0)) != FORMAT_VERSION:
                raise InputError(f"{self._path}, line {number}: format version {version} is not known. Upgrade Fallow.")
            return decode_json(line, Entry)
        except msgspec.DecodeError as error:
            advice = "Restore the file, or delete the line, whose mail may then be sent again."
            raise InputError(f"{self._path}, line {number} is damaged ({error}). {advice}") from error


@contextmanager
def open_mail_log(path: Path | None, *, writing: bool) -> Iterator[MailLog]:
    if path is None or not (writing or os.path.lexists(path)):
        yield MailLog(b"", path)
        return
    with attempting(f"open {path}", "Name another file with --state-file."):
        file = open(path, "a+b" if writing else "rb", opener=lambda name, flags: os.open(name, flags, 0o640))  # noqa: SIM115
    with file:
        if writing and not take_lock(file, path, wait=False):
            raise FallowError(f"another `fallow notify` is using {path}. This run did nothing.")
        file.seek(0)
        content = file.read()
        whole = content.rfind(b"\n") + 1
        rest = content[whole:]
        if rest.strip() and not rest.lstrip().startswith(b'{"format_version"'[: len(rest)]):
            raise InputError(f"{path} is not a record of `fallow notify`. Name another file with --state-file.")
        # An editor may have dropped the last line's newline.
        is_complete = content.rstrip().endswith(b"}")
        mail_log = MailLog(content + b"\n" * is_complete, path, file)
        if writing and whole < len(content):
            file.write(b"\n") if is_complete else file.truncate(whole)
        yield mail_log
