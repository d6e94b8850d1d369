"""The keeper's side of native/guests.c, by which a rank lets its guests run only while it sleeps."""

import mmap
import os
import signal
import time
from contextlib import suppress

_IS_OPEN, _SLEPT, _IS_LARGE, _CORES, _FIRST_SLOT = range(5)
_CORE, _GOOD_UNTIL, _FIRST_GROUP = range(3)
_GROUPS = 16
_SLOT_WORDS = _FIRST_GROUP + _GROUPS
# A guest of this size can push much of the program out of a shared cache.
_LARGE_MIB = 16
_GOOD_FOR_NS = 5 * 10**9


class GuestControl:
    """Each core that the rank offers has a slot. One keeper uses the slot with this number."""

    def __init__(self, descriptor: int, slot: int = 0) -> None:
        self.slot, self._words = slot, memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._own = self._words[_FIRST_SLOT + slot * _SLOT_WORDS :][:_SLOT_WORDS]

    def slept_s(self) -> float:
        return self._words[_SLEPT] / 1e9

    def cores(self) -> list[int]:
        return list(self._words[_FIRST_SLOT + _CORE :: _SLOT_WORDS][: self._words[_CORES]])

    def tell_size(self, memory_mib: float) -> None:
        if memory_mib > _LARGE_MIB:
            self._words[_IS_LARGE] = 1

    def hand_over(self, groups: set[int]) -> None:
        """Tell the rank to stop and continue these process groups from now on, and no others."""
        before = set(self._own[_FIRST_GROUP:]) - {0}
        listed = sorted(groups - {os.getpgrp()})[:_GROUPS]
        for nth, group in enumerate([*listed, *[0] * (_GROUPS - len(listed))], _FIRST_GROUP):
            self._own[nth] = group
        self._own[_GOOD_UNTIL] = time.monotonic_ns() + _GOOD_FOR_NS
        _signal((before & groups) - set(listed), signal.SIGCONT)
        if not self._words[_IS_OPEN]:
            _signal(set(listed), signal.SIGSTOP)
        # The rank may have begun to sleep, and let its guests run, just before that SIGSTOP.
        if self._words[_IS_OPEN]:
            _signal(set(listed), signal.SIGCONT)


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)
