"""What Slurm's controller says of its GPU nodes and its queue."""

import math
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fallow.formats.cluster.slurm_conf import conf_entries
from fallow.formats.text.files import decode
from fallow.model.cluster import is_mig
from fallow.slurm.commands import run
from fallow.slurm.hostlist import hosts_if_valid
from fallow.slurm.listings import CONFIG
from fallow.slurm.tres import parse_gres, parse_tres

TIMEOUT_S = 15
_FIELDS = (
    "JobArrayID", "JobID", "UserName", "Account", "Partition", "State", "Reason", "SubmitTime", "StartTime", "NodeList",
    "tres-alloc", "Name",
)  # fmt: skip
_TAKES_NO_JOBS = re.compile(
    r"DOWN(?<!POWERED_DOWN)(?<!POWERING_DOWN)(?<!POWER_DOWN)|DRAIN|FAIL|MAINT|INVAL|NOT_RESP|\*"
)


@dataclass(frozen=True)
class SlurmNode:
    """`gpus` and `held` count by type. A node that `is_closed` takes no new job, and one that `is_down` runs none."""

    name: str
    gpus: Mapping[str, int]
    held: Mapping[str, int]
    is_closed: bool
    is_down: bool


@dataclass(frozen=True)
class QueuedJob:
    """A job that runs or waits, `since` its start or its submission. An array's waiting tasks are one job."""

    job_id: str
    job_id_raw: str
    user: str
    account: str | None
    partition: str
    name: str
    state: str
    reason: str | None
    submit: datetime | None
    since: datetime | None
    nodes: tuple[str, ...]
    gpus: int


def ask_nodes() -> list[SlurmNode]:
    return list(parse_nodes(decode(run(["scontrol", "-a", "-d", "show", "nodes"], TIMEOUT_S))))


def parse_nodes(text: str) -> Iterator[SlurmNode]:
    for _, kind, entry in conf_entries(text, Path("scontrol show nodes")):
        gpus, shards = parse_gres(entry.get("gres", ""))
        state = entry.get("state", "").upper()
        if kind == "nodename" and gpus and "FUTURE" not in state:
            held = _held(entry.get("gresused", ""), gpus, shards)
            yield SlurmNode(entry[kind], gpus, held, bool(_TAKES_NO_JOBS.search(state)), state.startswith("DOWN"))


def _held(text: str, gpus: Mapping[str, int], shards: int) -> dict[str, int]:
    """A GPU is held if any of its shards is. Where Slurm does not list each GPU's, as few as can hold them count."""
    held, used = parse_gres(text)
    whole = [name for name in gpus if not is_mig(name)]
    if used and shards and whole:
        each = re.findall(r"[(,]([0-9]+)/[0-9]+", text)
        shared = sum(int(count) > 0 for count in each) or math.ceil(used * sum(map(gpus.__getitem__, whole)) / shards)
        held[whole[0]] = held.get(whole[0], 0) + shared
    return held


def ask_queue() -> list[QueuedJob]:
    # A job's name can hold any separator that its owner could foresee.
    mark = f"<{secrets.token_hex(8)}>"
    layout = ",".join(f"{field}:0{mark}" for field in _FIELDS)
    cells = decode(run(["squeue", "-a", "-h", "--local", f"--Format={layout}"], TIMEOUT_S)).split(mark)
    return [_job(*cells[at : at + len(_FIELDS)]) for at in range(0, len(cells) - len(_FIELDS), len(_FIELDS))]


def _job(*cells: str) -> QueuedJob:
    job_id, raw, user, account, partition, state, reason, submit, start, nodes, tres = map(str.strip, cells[:-1])
    since, held = submit if state == "PENDING" else start, parse_tres(tres if "=" in tres else "")
    return QueuedJob(
        job_id=job_id,
        job_id_raw=raw,
        user=user,
        account=None if account == "(null)" else account,
        partition=partition,
        name=cells[-1],
        state=state,
        reason=reason if state == "PENDING" and reason != "None" else None,
        submit=_moment(submit),
        since=_moment(since),
        nodes=hosts_if_valid(nodes),
        gpus=held.gpus + held.mig_slices,
    )


def _moment(text: str) -> datetime | None:
    return datetime.fromtimestamp(int(text), UTC) if text.isdecimal() else None


def ask_cluster_name() -> str | None:
    """The name of this machine's cluster. Raises FallowError."""
    found = re.search(r"(?m)^ClusterName\s*=\s*(\S+)", decode(run(list(CONFIG), TIMEOUT_S)))
    return found and found[1].lower()
