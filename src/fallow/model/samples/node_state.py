"""A node's current state, as its monitor publishes it. These structs are the format: see docs/formats.md."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from fallow.model.samples.records import HolderKind

FORMAT_VERSION = 1
PUBLISH_EVERY_S = 15
# A time by the node's own clock.
Time = Annotated[datetime, msgspec.Meta(tz=True)]


class GpuHolder(msgspec.Struct, frozen=True):
    """A job or user that has held the GPU without a break from `since` on."""

    kind: HolderKind
    since: Time
    job_id: str | None
    job_id_raw: str | None
    user: str | None


class GpuState(msgspec.Struct, frozen=True):
    """One GPU's current state. Every reading from `idle_since` to `last_reading` was idle, with no gaps."""

    uuid: str
    index: int | None
    model: str | None
    card_share: float
    memory_total_mib: int | None
    memory_used_mib: int | None
    holders: tuple[GpuHolder, ...]
    activity: Literal["working", "idle", "unknown"]
    last_reading: Time | None
    last_active: Time | None
    idle_since: Time | None


class NodeState(msgspec.Struct, frozen=True):
    format_version: int
    node: str
    time: Time
    gpus: tuple[GpuState, ...]
