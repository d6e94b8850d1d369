"""A ticket marks a running import of samples. It lets workers write for that import, and retry their tasks."""

import secrets
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import msgspec

from fallow.model.errors import FallowError, attempting
from fallow.store.access import make_folder
from fallow.store.imports import Part
from fallow.store.measurements import remove_partial_files
from fallow.system.access import privately

_PREFIX, _COUNT = ".import-", struct.Struct("<q")


@dataclass(frozen=True)
class Ticket:
    folder: Path

    def check(self) -> None:
        """Fails on a machine that does not see the store, and once the import is over."""
        if not self.folder.is_dir():
            advice = "Workers need the store at the same path as this machine."
            raise FallowError(f"a worker cannot see the store at {self.folder.parent}. {advice}")

    def first_count(self, task: int, step: int, count: int) -> int:
        """The count from a step's first attempt. A retry finds its samples already stored, and would count 0."""
        self.check()
        path = self.folder / str(task)
        with attempting(f"write {path}", kind=FallowError), open(path, "a+b", opener=privately) as file:
            file.seek(step * _COUNT.size)
            if len(earlier := file.read(_COUNT.size)) == _COUNT.size:
                return int(_COUNT.unpack(earlier)[0])
            file.write(_COUNT.pack(count))
        return count

    def note(self, task: int, part: Part) -> None:
        """Notes a part before it is stored, so that it can be taken back even if the import fails."""
        path = self.folder / f"{task}.parts"
        with attempting(f"write {path}", kind=FallowError), open(path, "ab", opener=privately) as file:
            file.write(msgspec.json.encode(part) + b"\n")

    def parts(self) -> list[Part]:
        notes = (path.read_bytes().rpartition(b"\n")[0] for path in sorted(self.folder.glob("*.parts")))
        return [part for lines in notes for part in msgspec.json.Decoder(Part).decode_lines(lines)]


@contextmanager
def issued(store: Path) -> Iterator[Ticket]:
    """Issues a ticket for the block. The caller holds the store's lock, so other tickets are from killed imports."""
    if stale := list(store.glob(f"{_PREFIX}*")):
        for home in store.glob("nodes/*"):
            remove_partial_files(store, unquote(home.name))
    for folder in stale:
        shutil.rmtree(folder, ignore_errors=True)
    ticket = Ticket(store.resolve() / f"{_PREFIX}{secrets.token_hex(8)}")
    with attempting(f"write to {store}", kind=FallowError):
        make_folder(ticket.folder)
    try:
        yield ticket
    finally:
        shutil.rmtree(ticket.folder, ignore_errors=True)
