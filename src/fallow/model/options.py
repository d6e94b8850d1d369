"""What a caller says about reading a log, choosing its jobs and describing the cluster."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from fallow.model.errors import InputError

# What a filter chooses by, and `fallow usage` groups by.
UsageKey = Literal["user", "account", "partition", "qos", "gpu_type", "month"]
PLURALS = {"user": "users", "account": "accounts", "partition": "partitions", "qos": "QOS"}


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """The names as a tuple. A single string is one name, not a sequence of letters."""
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def as_cluster_name(name: str | None) -> str | None:
    """The name in lower case, as Slurm keeps it."""
    if name is not None and not 0 < len(name.strip().encode(errors="replace")) <= 64:
        raise InputError("--cluster-name takes a name of 1 to 64 characters, such as Slurm's ClusterName.")
    return name and name.strip().lower()


@dataclass(frozen=True)
class ReadOptions:
    """`columns` names the columns of a file with no header. `mapping` gives the column for a field of the job table.

    Without a `timezone`, times are read in `default_zone`, or else in this machine's, and a note says so.
    `sampled_every_s` is the time between the rounds of a GPU log that has no times.
    `slurm_version` is that of the Slurm that wrote a job log, for a log that does not say.
    """

    columns: tuple[str, ...] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)
    timezone: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    default_zone: str | None = None
    sampled_every_s: float | None = None
    slurm_version: str | None = None

    def __post_init__(self) -> None:
        if self.sampled_every_s is not None and not 0.001 <= self.sampled_every_s <= 3600:
            raise InputError("--sampled-every must be from 1ms to 1h.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"the date order is dmy or mdy, not {self.date_order!r}.")


@dataclass(frozen=True)
class Filter:
    """Keeps jobs that waited or ran between `since` and `until`, and that match each list that is given.

    An account stands for its child accounts too. `cluster_name` chooses among clusters, or names one that has no name.
    """

    since: datetime | None = None
    until: datetime | None = None
    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    cluster_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("users", "accounts", "partitions", "qos"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        object.__setattr__(self, "cluster_name", as_cluster_name(self.cluster_name))
        given = [moment for moment in (self.since, self.until) if moment is not None]
        if not all(isinstance(moment, datetime) and moment.tzinfo for moment in given):
            raise InputError("since and until are datetimes with a zone, as in datetime(2026, 1, 1, tzinfo=UTC).")
        if self.since and self.until and self.since >= self.until:
            raise InputError("--since must be earlier than --until.")

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """The non-empty name lists, keyed by the job table's column."""
        lists = {"user": self.users, "account": self.accounts, "partition": self.partitions, "qos": self.qos}
        return {column: names for column, names in lists.items() if names}

    @property
    def seconds(self) -> tuple[float | None, float | None]:
        """`since` and `until` in Unix seconds."""
        return self.since.timestamp() if self.since else None, self.until.timestamp() if self.until else None


@dataclass(frozen=True)
class ClusterOptions:
    """A file that describes the cluster, or the size of its identical nodes."""

    file: Path | str | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None
    cpus_per_node: int | None = None

    def __post_init__(self) -> None:
        sized = self.gpus_per_node is not None or self.cpus_per_node is not None
        if self.file is not None and (sized or self.nodes is not None):
            raise InputError("describe the cluster with --cluster FILE or with --nodes, not both.")
        if sized and self.nodes is None:
            raise InputError("--gpus-per-node and --cpus-per-node need --nodes.")
        for flag, value, least in (
            ("--nodes", self.nodes, 1),
            ("--gpus-per-node", self.gpus_per_node, 0),
            ("--cpus-per-node", self.cpus_per_node, 1),
        ):
            if value is not None and not least <= value <= 1_000_000:
                raise InputError(f"{flag} must be from {least} to 1,000,000, not {value}.")


@dataclass(frozen=True)
class SlurmOptions:
    """Slurm configuration files and a version that add to what the source holds.

    With `calibrate`, capacity over time and per-user caps are estimated from the record where they are not given.
    """

    files: tuple[Path | str, ...] = ()
    version: str | None = None
    calibrate: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", (self.files,) if isinstance(self.files, str | Path) else tuple(self.files))


@dataclass(frozen=True)
class SampleOptions:
    """Options for importing samples. `job` is the job that a log's GPUs belonged to.

    `nodes` names the node if the log does not. If the source names its nodes, `nodes` selects among them.
    """

    nodes: tuple[str, ...] = ()
    job: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", as_names(self.nodes))
        if self.job is not None and not re.fullmatch(r"[0-9]+([_+][0-9]+)?", self.job):
            raise InputError(f"--job takes an id such as 1234 or 1234_5, not {self.job!r}.")


@dataclass(frozen=True)
class WorkerOptions:
    """Where work runs, if not on this machine: on the Dask cluster at `scheduler`, or in `slurm_workers` Slurm jobs."""

    scheduler: str | None = None
    slurm_workers: int | None = None

    def __post_init__(self) -> None:
        if self.scheduler is not None and self.slurm_workers is not None:
            raise InputError("give --scheduler or --slurm-workers, not both.")
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address such as tcp://login1:8786.")
        if self.slurm_workers is not None and not 1 <= self.slurm_workers <= 1000:
            raise InputError(f"--slurm-workers must be from 1 to 1,000, not {self.slurm_workers}.")
