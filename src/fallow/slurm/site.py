"""What a site has configured: its scheduler, partitions, QOS and associations."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fallow.slurm.billing import Weights
from fallow.slurm.scheduling import MODERN_BACKFILL_SINCE, Scheduling, Version

JOBS = "jobs"
# How slurm.conf and scontrol say that a setting has no value, in lower case.
UNSET = ("", "(null)", "n/a", "none")
WHOLE_FILE_KEYS = ("clustername", "slurmctldhost", "controlmachine")
# The most that may be in use at once, keyed by Slurm's TRES name, or by JOBS for the number of jobs.
Caps = Mapping[str, int]


@dataclass(frozen=True)
class Partition:
    """`billing_weights` are None if they could not be read. `lines` has its settings as given, by lower-case key."""

    tier: int = 1
    job_factor: int = 1
    qos: str | None = None
    billing_weights: Weights | None = ()
    lines: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Qos:
    """A QOS. With `over_partition`, its caps take precedence over those of the partition's QOS.

    `listed` is its row in sacctmgr's listing, by lower-case column. A missing column means unknown, not unset.
    """

    priority: int = 0
    usage_factor: float = 1.0
    total: Caps = field(default_factory=dict)
    per_user: Caps = field(default_factory=dict)
    per_account: Caps = field(default_factory=dict)
    over_partition: bool = False
    listed: Mapping[str, str] = field(default_factory=dict, compare=False)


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


@dataclass(frozen=True)
class Site:
    """A site's Slurm configuration, by default Slurm's own. `lines` has the settings as given, by lower-case key.

    `unmodelled` names the settings that affect scheduling but that the model lacks. `clusters` are the clusters that
    share the accounting database, as far as a listing of associations shows.
    """

    scheduling: Scheduling = field(default_factory=Scheduling)
    version: Version | None = None
    lines: Mapping[str, str] = field(default_factory=dict)
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    qos: Mapping[str, Qos] = field(default_factory=dict)
    associations: tuple[Association, ...] = ()
    unmodelled: tuple[str, ...] = ()
    clusters: frozenset[str] = frozenset()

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

    @property
    def has_modern_backfill(self) -> bool:
        return self.version is None or self.version >= MODERN_BACKFILL_SINCE
