"""How keepers share out the tasks: each claims one by creating a symlink. Standard library only."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress

TASKS, CLAIMS = "tasks.jsonl", "claims"


class Claims:
    def __init__(self, runs: str, rank: int, size: int) -> None:
        self._tasks, self._folder, self._rank, self._size = f"{runs}/{TASKS}", f"{runs}/{CLAIMS}", rank, size
        self._seen_ns: int | None = None

    def free(self) -> Iterator[tuple[int, list[str]]]:
        """Yield (number, [key, log, script]) of unclaimed tasks: this rank's share first, so ranks seldom collide."""
        if (changed_ns := os.stat(self._folder).st_mtime_ns) == self._seen_ns:
            return
        self._seen_ns = changed_ns
        for own_share in (True, False):
            taken = set(os.listdir(self._folder))
            with open(self._tasks, "rb") as file:
                for nth, line in enumerate(file):
                    if (nth % self._size == self._rank) == own_share and str(nth) not in taken:
                        yield nth, json.loads(line)

    def take(self, nth: int) -> bool:
        with suppress(FileExistsError):
            os.symlink(str(self._rank), f"{self._folder}/{nth}")
            return True
        return False

    def give_back(self, nth: int) -> None:
        os.unlink(f"{self._folder}/{nth}")
