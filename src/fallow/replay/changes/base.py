"""The base class of all changes. docs/architecture.md has a recipe for a new one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from fallow.model.cluster import Resource
from fallow.model.jobs.scope import Scope
from fallow.model.units import DAY, HOUR, MINUTE, format_duration
from fallow.replay.scenario import Scenario
from fallow.slurm.edits import Edit
from fallow.slurm.missing import NODES, Missing
from fallow.slurm.site import Site

ROUND_S = (
    *(minutes * MINUTE for minutes in (5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 4, 6, 8, 12, 18, 24, 36)),
    *(days * DAY for days in (2, 3, 5, 7, 14, 30)),
)
NEEDS_NODES = "it needs the cluster's nodes and each job's share of them"
# Changes that are made together are of the first of their kinds.
ChangeKind = Literal["policy", "capacity", "workload", "scheduling"]
_KINDS: list[type["Change"]] = []


@dataclass(frozen=True)
class Sizing:
    """The site's figures from which a change computes its options, so that nothing is tuned by hand.

    `long_wait_s` is the 99th-percentile wait in the `earlier` part. `scope` serves only to tell what would be unsafe.
    """

    earlier: Scenario
    long_wait_s: float
    scope: Scope

    @property
    def has_users(self) -> bool:
        return self.earlier.jobs["user"].n_unique() > 1

    def spans(self, *factors: float) -> list[int]:
        """Round durations near the given multiples of `long_wait_s`."""
        return list(dict.fromkeys(_rounded(factor * self.long_wait_s) for factor in factors))


class QosLimit(NamedTuple):
    """A change to one limit of a QOS. As in sacctmgr, -1 means no limit."""

    qos: str
    limit: str
    old: int
    new: int


class Change:
    """A change to a scenario. A subclass is a frozen dataclass, whose compared fields are its settings in JSON.

    An `order` registers it: changes are named, applied and tried in that order. `subject` names it in "Not tried".
    """

    order: ClassVar[int]
    subject: ClassVar[str]
    # The settings' values in JSON when the change is not made. The default is null.
    unset: ClassVar[Mapping[str, Any]] = {}
    # Whether other changes build on it, and so must be applied after it.
    applies_first: ClassVar[bool] = False
    # A warning to print in NOTE.md.
    risk: ClassVar[str | None] = None
    # "policy" marks a change that is the site's own decision.
    kind: ClassVar[ChangeKind] = "scheduling"
    # Whether it can only be applied in Slurm's own configuration.
    needs_slurm: ClassVar[bool] = True
    # The names of the findings whose hours it can win back.
    addresses: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "order" in vars(cls):
            _KINDS.append(cls)

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        """Return the changed scenario. Any measurement, such as the size of a large job, must use only `earlier`."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        raise NotImplementedError

    def action(self, resource: Resource) -> str | None:
        """What the change does, as an instruction in plain words."""
        raise NotImplementedError

    @classmethod
    def options(cls, sizing: Sizing) -> Sequence[Self]:
        """The variants of this change that a search tries."""
        return ()

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        """The one variant that a plan tries beside the search's winner."""
        return None

    @property
    def assumption(self) -> str | None:
        """What the change assumes of people, with the range that `variants` spans."""
        return None

    def variants(self) -> tuple[Self, Self]:
        """The change under a cautious assumption, and under a hopeful one."""
        return self, self

    def cannot_replay(self, today: Scenario) -> str | None:
        """Why this log or this site does not allow the change to be replayed, or None."""
        return None

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        """Why the change is unsafe or impossible on this site, or None."""
        return None

    def missing(self, scenario: Scenario) -> Iterable[Missing]:
        """The site settings that Fallow lacks, and needs to tell that the change is safe."""
        return ()

    def slurm_conf(self, site: Site) -> Mapping[str, str]:
        """New slurm.conf values by key. Priority weights and SchedulerParameters are derived from `apply` instead."""
        return {}

    def qos_limits(self, scenario: Scenario) -> Iterable[QosLimit]:
        return ()

    def edits(self, today: Scenario) -> Iterable[Edit]:
        """Any further edits to the scenario's site, which does not have the change yet."""
        return ()


def all_kinds() -> list[type[Change]]:
    return sorted(_KINDS, key=lambda kind: kind.order)


def missing_nodes(scenario: Scenario) -> list[Missing]:
    """What is missing for a change that names nodes: the real nodes and partitions, unless they are known."""
    cluster = scenario.cluster
    return [] if cluster.has_real_names and cluster.partitions and not scenario.pooled else [NODES]


def beyond_the_replay(sizing: Sizing) -> str | None:
    """The obstacle to a change of the whole site, when only some partitions were replayed."""
    return "it would also act on the partitions that were left out" if sizing.scope.only_partitions else None


def span(seconds: float) -> str:
    return format_duration(seconds).replace(".0 ", " ")


def _rounded(seconds: float) -> int:
    return min(ROUND_S, key=lambda round_s: max(round_s / max(seconds, 1), seconds / round_s))
