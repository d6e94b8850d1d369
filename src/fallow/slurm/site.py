"""What a site has configured: its scheduler, partitions, QOS and associations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fallow.slurm.billing import Weights
from fallow.slurm.scheduling import Scheduling, Version

JOBS = "jobs"
# How slurm.conf and scontrol say that a setting has no value, in lower case.
UNSET = ("", "(null)", "n/a", "none")
WHOLE_FILE_KEYS = ("clustername", "slurmctldhost", "controlmachine")
# The most that may be in use at once, keyed by Slurm's TRES name, or by JOBS for the number of jobs.
Caps = Mapping[str, int]
# What else a cap can be on: minutes of time limit that are left, minutes used, or waiting jobs that gain age.
Limited = Literal["run_minutes", "minutes", "accruing"]
# Such caps, by whether they hold for all jobs together, for each user or for each account.
MoreCaps = Mapping[tuple[Limited, Literal["total", "user", "account"]], Caps]


class Unmodelled(NamedTuple):
    """A setting that the model lacks. It bears only on the jobs that are `of` the `name`, or on all."""

    text: str
    of: Literal["partition", "qos", "account", "tres", "trait"] | None = None
    name: str = ""


@dataclass(frozen=True)
class Partition:
    """`billing_weights` are None if they could not be read. `lines` has its settings as given, by lower-case key.

    An empty `preempt_mode` leaves that to the cluster. With `exclusive`, every job gets whole nodes.
    """

    tier: int = 1
    job_factor: int = 1
    qos: str | None = None
    billing_weights: Weights | None = ()
    lines: Mapping[str, str] = field(default_factory=dict, compare=False)
    max_time_s: int | None = None
    preempt_mode: frozenset[str] = frozenset()
    grace_s: int = 0
    exclusive: bool = False


@dataclass(frozen=True)
class Qos:
    """A QOS. With `over_partition`, its caps take precedence over those of the partition's QOS.

    It `preempts` those other QOS. `flags` and `preempt_mode` are in lower case, and an empty mode is the cluster's.

    `listed` is its row in sacctmgr's listing, by lower-case column. A missing column means unknown, not unset.
    """

    priority: int = 0
    usage_factor: float = 1.0
    total: Caps = field(default_factory=dict)
    per_user: Caps = field(default_factory=dict)
    per_account: Caps = field(default_factory=dict)
    over_partition: bool = False
    listed: Mapping[str, str] = field(default_factory=dict, compare=False)
    more_caps: MoreCaps = field(default_factory=dict)
    max_wall_s: int | None = None
    flags: frozenset[str] = frozenset()
    preempts: frozenset[str] = frozenset()
    preempt_mode: frozenset[str] = frozenset()
    grace_s: int = 0
    exempt_s: int | None = None


@dataclass(frozen=True)
class Association:
    """An account, or with `user` one of its members. With no `shares`, it competes as part of its parent.

    `listed` is its row in sacctmgr's listing, by lower-case column.
    """

    account: str
    user: str | None = None
    parent: str | None = None
    shares: int | None = 1
    priority: int = 0
    total: Caps = field(default_factory=dict)
    max_jobs: int | None = None
    listed: Mapping[str, str] = field(default_factory=dict, compare=False)
    more_caps: MoreCaps = field(default_factory=dict)
    max_wall_s: int | None = None


@dataclass(frozen=True)
class SubmitModule:
    """The settings of Fallow's submit module, in force from `since`. It acts in `partitions`, or else in all.

    `predictor` gives a job's expected run time, and that times its share of the cluster is its area. The smallest jobs
    get a nice value of -`head_start`, which shrinks with the area's square root, to 0 at `large_s`.
    One-node jobs whose limit passes `short_s` stay off `short_nodes`, unless they ask for more than `node_cpus` or
    `node_gpus`, and so might have needed two nodes.
    """

    predictor: str = "limit"
    head_start: int = 0
    large_s: float = 1.0
    short_nodes: tuple[str, ...] = ()
    short_s: int = 0
    node_cpus: int | None = None
    node_gpus: int | None = None
    partitions: tuple[str, ...] = ()
    since: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Site:
    """A site's Slurm configuration, by default Slurm's own. `lines` has the settings as given, by lower-case key.

    `unmodelled` names the settings that affect scheduling but that the model lacks. `clusters` are the clusters that
    share the accounting database, as far as a listing of associations shows. Each of `earlier` is a Unix time, and
    the configuration that held up to it.
    """

    scheduling: Scheduling = field(default_factory=Scheduling)
    version: Version | None = None
    lines: Mapping[str, str] = field(default_factory=dict)
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    qos: Mapping[str, Qos] = field(default_factory=dict)
    associations: tuple[Association, ...] = ()
    unmodelled: tuple[Unmodelled, ...] = ()
    clusters: frozenset[str] = frozenset()
    module: SubmitModule | None = None
    earlier: tuple[tuple[int, "Site"], ...] = ()
    # slurm.conf's own lines for nodes, by lower-case key.
    node_lines: tuple[Mapping[str, str], ...] = field(default=(), compare=False)

    def list_setting(self, key: str) -> list[str]:
        return [item.strip() for item in self.lines.get(key.lower(), "").split(",") if item.strip()]

    def option(self, key: str, name: str) -> str | None:
        """The value of `name=value` in the list setting `key`, or "" for a flag. Like Slurm, it takes the first."""
        options = (item.partition("=") for item in self.list_setting(key))
        return next((value for found, _, value in options if found.lower() == name.lower()), None)

    @property
    def version_text(self) -> str | None:
        return ".".join(f"{part:02}" if nth == 1 else str(part) for nth, part in enumerate(self.version or ())) or None

    @property
    def is_from_scontrol(self) -> bool:
        """Whether the settings came from `scontrol show config`, which omits some of what slurm.conf holds."""
        return self.is_complete and "boot_time" in self.lines

    @property
    def is_complete(self) -> bool:
        """Whether the whole configuration was given, so that a key that it lacks is at its default."""
        return not self.lines.keys().isdisjoint(WHOLE_FILE_KEYS)

    @property
    def enforces_limits(self) -> bool:
        """Whether Slurm enforces limits. Without the whole configuration, it is assumed to."""
        enforced = self.lines.get("accountingstorageenforce", "" if self.is_complete else "limits").lower().split(",")
        return not {"limits", "safe", "all"}.isdisjoint(enforced)

    def qos_of(self, partition: str, qos: str) -> list[tuple[str, Qos]]:
        """The listed QOS that bind a job, by name. Where both set a limit, the first one's holds."""
        names = [self.partitions.get(partition, Partition()).qos or "", qos.lower()]
        is_reversed = self.qos.get(names[1], Qos()).over_partition
        return [(name, self.qos[name]) for name in names[:: -1 if is_reversed else 1] if name in self.qos]

    @property
    def preempts_by(self) -> Literal["qos", "partition"] | None:
        """What decides who may preempt whom. None if Slurm does not preempt, or if its rules were not given."""
        plugin = self.lines.get("preempttype", "").lower()
        if self.preempt_mode <= {"off"}:
            return None
        if plugin.endswith("partition_prio") and len({partition.tier for partition in self.partitions.values()}) > 1:
            return "partition"
        within = "within" in self.preempt_mode or any("within" in qos.preempt_mode for qos in self.qos.values())
        return "qos" if plugin.endswith("qos") and (within or any(qos.preempts for qos in self.qos.values())) else None

    @property
    def preempt_mode(self) -> frozenset[str]:
        return frozenset(item.lower() for item in self.list_setting("PreemptMode"))
