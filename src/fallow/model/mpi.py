"""What the store keeps of an MPI profile. Jobs write these themselves, so every field is bounded."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

FORMAT_VERSION = 1
Imbalance = Literal["none", "fixed", "moving"]
_Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**8)]


class MpiSummary(msgspec.Struct, frozen=True, kw_only=True):
    """`job_id` is SLURM_JOB_ID. `worst_site` names the call site with the most waiting."""

    format_version: int
    job_id: Annotated[str, msgspec.Meta(pattern=r"^\d{1,20}$")]
    start: Annotated[datetime, msgspec.Meta(tz=True)]
    ranks: _Count
    nodes: _Count
    run_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    core_hours: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    complete: bool
    wait_pct: _Percent
    transfer_pct: _Percent
    reclaimable_pct: _Percent
    imbalance: Imbalance
    worst_site: Annotated[str, msgspec.Meta(max_length=300)] | None
    guest_core_hours: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None
