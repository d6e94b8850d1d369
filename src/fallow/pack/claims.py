"""Which worker runs which command. Making a symbolic link is atomic on every shared file system, so each is a claim."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fallow.model.errors import FallowError, attempting
from fallow.pack.journal import Journal
from fallow.pack.roster import Roster

_JOURNAL = "journal"


class Claims:
    """The link `KEY.TURN` names a worker. It takes one turn to start a command, and the next to record its end.

    Whoever takes over from a dead worker takes that next turn, so only one of the two can have it.
    """

    def __init__(self, journal: Journal, roster: Roster) -> None:
        self.roster, self._journal, self._folder = roster, journal, journal.folder / "claims"
        self._turns = dict[str, int]()
        with attempting(f"write to {journal.folder}", "Name another folder with --logs."):
            for folder in (self._folder, journal.folder / "logs"):
                folder.mkdir(exist_ok=True)

    def holder(self, key: str) -> str | None:
        """The worker with a claim whose end the journal does not have, as far as that has been read."""
        return self._latest(key)[1]

    def take(self, key: str) -> bool:
        """False if a living worker has it, or if the journal has news of it."""
        (turn, holder), known = self._latest(key), self._journal.last(key)
        if holder:
            if self.roster.sign_of(holder):
                return False
            self._journal.refresh(holder)
        if is_ours := self._journal.last(key) == known and self._link(key, turn + 1):
            self._turns[key] = turn + 1
        return is_ours

    def end(self, key: str) -> int | None:
        """The turn under which to record the run. None if another worker has taken the command over."""
        if _JOURNAL in self._turns and self.is_lost(_JOURNAL):
            del self._turns[_JOURNAL]
            self._journal.begin(self.roster.name)
        turn = self._turns.pop(key) + 1
        return turn if self._link(key, turn) else None

    def is_lost(self, key: str) -> bool:
        return (self._folder / f"{key}.{self._turns[key] + 1}").is_symlink()

    def _latest(self, key: str) -> tuple[int, str | None]:
        turn, holder = last.turn if (last := self._journal.last(key)) else 0, None
        while (path := self._folder / f"{key}.{turn + 1}").is_symlink():
            turn, holder = turn + 1, re.sub("[^0-9a-f]", "", path.readlink().name)
        return turn, holder

    def _link(self, key: str, turn: int) -> bool:
        with attempting(f"write to {self._folder}", "It needs symbolic links.", kind=FallowError):
            try:
                (path := self._folder / f"{key}.{turn}").symlink_to(self.roster.name)
            except FileExistsError:
                # NFS may repeat a request whose answer was lost.
                return path.readlink().name == self.roster.name
        return True


@contextmanager
def joining(journal: Journal, job: str) -> Iterator[Claims]:
    """Joins the sweep as a worker. The first to come writes the main journal."""
    with closing(Roster(journal.folder, job)) as roster:
        claims = Claims(journal, roster)
        journal.begin(None if claims.take(_JOURNAL) else roster.name)
        yield claims


def gather(journal: Journal) -> None:
    """Moves the files of workers that have gone into the main journal, unless a living one still writes that."""
    if journal.writers():
        with closing(Roster(journal.folder, "")) as roster:
            if Claims(journal, roster).take(_JOURNAL):
                journal.begin(None)
                for worker in journal.writers():
                    if not roster.sign_of(worker):
                        journal.absorb(worker)
    journal.refresh()
