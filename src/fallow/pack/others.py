"""The commands that other workers have taken: noting their ends, and getting back those that are left."""

import time
from collections.abc import Callable, Iterator
from functools import cache

from fallow.formats.commands import Command
from fallow.pack.claims import Claims
from fallow.pack.journal import Journal

_WHILE_BUSY_S = 30


class Others:
    def __init__(self, journal: Journal, claims: Claims, is_over: Callable[[Command], bool]) -> None:
        self._journal, self._claims, self._is_over = journal, claims, is_over
        self.commands, self._beats = dict[str, Command](), dict[str, int]()
        self._looked, self._workers, self.are_awaited = 0.0, 1, False

    def add(self, command: Command) -> None:
        self.commands[command.key], self.are_awaited = command, True

    def freed(self, *, has_room: bool, is_idle: bool) -> Iterator[Command]:
        """Those that can be run here again. With many workers each looks less often, to spare the file system."""
        if not is_idle:
            self._beats, self.are_awaited = {}, bool(self.commands)
        if not self.commands or time.monotonic() - self._looked < max(
            1 if has_room else _WHILE_BUSY_S, self._workers / 5
        ):
            return
        self._looked, holders, sign_of = time.monotonic(), set[str](), cache(self._claims.roster.sign_of)
        self._journal.refresh()
        for key, command in list(self.commands.items()):
            if self._is_over(command):
                del self.commands[key]
            elif (holder := self._claims.holder(key)) and sign_of(holder):
                holders.add(holder)
            else:
                yield self.commands.pop(key)
        # The job holds this node in any case. In another job, waiting would leave GPUs idle: a heartbeat is enough.
        signs = {name: sign for name in holders if (sign := sign_of(name))}
        awaited = [
            name
            for name, sign in signs.items()
            if sign.job == self._claims.roster.job or self._beats.setdefault(name, sign.beat_ns) == sign.beat_ns
        ]
        self._workers, self.are_awaited = len(holders), bool(awaited)
