"""Turning surveys of the node into holdings: when each holder had each GPU."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from fallow.model.samples.devices import Device
from fallow.model.samples.records import Evidence, Holder, Holding, Record

UNKNOWN = Holder("others", "unknown")


class Claim(NamedTuple):
    """A claim that is not `exact` starts no earlier than the GPU's last holding ended."""

    since_ns: int
    evidence: Evidence
    exact: bool = False


@dataclass
class Survey:
    """One survey of the node. `claims` are by GPU and holder. `ends` has the exact end of holders that just left."""

    time_ns: int
    holders: dict[str, Holder] = field(default_factory=dict)
    claims: dict[tuple[str, str], Claim] = field(default_factory=dict)
    ends: dict[str, int] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)

    @classmethod
    def of_unknown_holders(cls, devices: Sequence[Device]) -> "Survey":
        """The stand-in for a failed survey. GPUs must neither stay with jobs that may have ended, nor count as free."""
        now_ns = time.monotonic_ns()
        claims = {(device.uuid, UNKNOWN.key): Claim(now_ns, "process") for device in devices}
        return cls(now_ns, {UNKNOWN.key: UNKNOWN}, claims)


class Holdings:
    """A holding with no exact end lasts until the first survey that lacks it, or until its successor starts."""

    def __init__(self) -> None:
        self.holders: dict[str, Holder] = {}
        self.open: dict[tuple[str, str], Holding] = {}
        self._freed_ns: dict[str, int] = {}
        self._looked_ns = 0

    def standing(self) -> list[Record]:
        """The records that a new segment must repeat to stand alone."""
        return [*self.holders.values(), *self.open.values()]

    def apply(self, survey: Survey) -> list[Record]:
        records: list[Record] = [holder for key, holder in survey.holders.items() if self.holders.get(key) != holder]
        self.holders = survey.holders
        new = {pair: claim for pair, claim in survey.claims.items() if pair not in self.open}
        for gpu, key in self.open.keys() - survey.claims.keys():
            if key not in survey.ends:
                successors = [claim.since_ns for (other, _), claim in new.items() if other == gpu]
                self._freed_ns[gpu] = max(self._looked_ns, min([survey.time_ns, *successors]))
                records.append(replace(self.open.pop((gpu, key)), end_ns=self._freed_ns[gpu]))
        for (gpu, key), claim in new.items():
            start_ns = claim.since_ns if claim.exact else max(claim.since_ns, self._freed_ns.get(gpu, 0))
            self.open[gpu, key] = Holding(gpu, key, claim.evidence, start_ns)
            records.append(self.open[gpu, key])
        for gpu, key in [pair for pair in self.open if pair[1] in survey.ends]:
            records.append(replace(self.open.pop((gpu, key)), end_ns=survey.ends[key]))
        self._looked_ns = survey.time_ns
        return records + survey.records
