"""Predicting what a command needs from similar commands that have run."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import astuple

from fallow.formats.commands import Command
from fallow.pack.tenants import HEAVY, LEAST_MEMORY_MIB, CommandNeeds, Tenant

# A kind of command: its text without numbers, and then the one number that affects its needs, if any.
Kind = tuple[bytes, ...]
FEW = 3
_NUMBER = re.compile(rb"\d+(?:\.\d+)?(?:e-?\d+)?")
_RECENT, _REMEMBERED = 8, 32
_ALIKE_MEMORY = 1.25
_STRANGER_LAG_S = 60


class Experience:
    def __init__(self) -> None:
        self._kinds: defaultdict[Kind, deque[Tenant]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._programs: defaultdict[bytes, deque[Tenant]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._all: deque[Tenant] = deque(maxlen=_RECENT)
        self._telling: dict[bytes, int] = {}

    def kind_of(self, command: Command) -> Kind:
        pattern = _NUMBER.sub(b"\0", command.script)
        return (pattern, _numbers(command)[self._telling[pattern]]) if pattern in self._telling else (pattern,)

    def learn(self, tenant: Tenant) -> bool:
        """Add a measured command, whose later figures will count too. Returns whether its kind was split."""
        if tenant.is_learnt or not tenant.is_known:
            return False
        tenant.is_learnt, kind = True, self.kind_of(tenant.command)
        for known in (self._kinds[kind], self._programs[_program(tenant.command)], self._all):
            known.append(tenant)
        if len(kind) > 1 or (nth := _telling_number(self._kinds[kind])) is None:
            return False
        self._telling[kind[0]] = nth
        for earlier in self._kinds.pop(kind):
            self._kinds[self.kind_of(earlier.command)].append(earlier)
        return True

    def expect(self, command: Command) -> tuple[CommandNeeds, bool]:
        """The most that recent similar commands needed, and whether they are many and alike enough to trust."""
        if not self._all:
            return CommandNeeds(HEAVY, LEAST_MEMORY_MIB, 1, 0, _STRANGER_LAG_S), False
        same_kind = list(self._kinds.get(self.kind_of(command), ()))
        same_program = self._programs.get(_program(command), ())
        known = [tenant.needs for tenant in same_kind[-_RECENT:] or same_program or self._all]
        most = CommandNeeds(*map(max, zip(*map(astuple, known), strict=True)))
        if same_kind and min(needs.busy for needs in known) > HEAVY:
            return most, False
        if most.busy > HEAVY or not same_program:
            lag_s = most.lag_s if same_program else _STRANGER_LAG_S
            return CommandNeeds(HEAVY, most.memory_mib, most.cores, most.host_mib, lag_s), False
        # A command with new words may train another model. Words count as mere names once several made no difference.
        names = {self.kind_of(tenant.command)[0] for tenant in same_program}
        words_are_names = len(names) >= FEW and _are_alike(same_program)
        return most, len(same_kind) >= FEW or words_are_names


def _program(command: Command) -> bytes:
    """The program and its script: the first two words that are not options or settings."""
    words = _NUMBER.sub(b"", command.script).rpartition(b"&&")[2].split()
    words = [word for word in words if b"=" not in word and word not in (b"-m", b"-u")]
    return b" ".join(word for word in words[:2] if not word.startswith(b"-"))


def _numbers(command: Command) -> list[bytes]:
    return _NUMBER.findall(command.script)


def _telling_number(tenants: Sequence[Tenant]) -> int | None:
    """The index of the number that explains why needs differ (a batch size, not a seed). It takes two repeats."""
    for nth in () if _are_alike(tenants) else range(len(_numbers(tenants[0].command))):
        groups = defaultdict(list)
        for tenant in tenants:
            groups[_numbers(tenant.command)[nth]].append(tenant)
        if len(tenants) - len(groups) >= 2 and all(map(_are_alike, groups.values())):
            return nth
    return None


def _are_alike(tenants: Sequence[Tenant]) -> bool:
    memory = [tenant.needs.memory_mib for tenant in tenants]
    return max(memory) <= _ALIKE_MEMORY * min(memory) and len({t.needs.busy > HEAVY for t in tenants}) == 1
