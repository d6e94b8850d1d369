"""How long a store keeps a node's raw samples, and who may read them."""

from dataclasses import dataclass
from typing import Literal

from fallow.model.errors import InputError
from fallow.model.units import DAY

Readers = Literal["owner", "group", "all"]
FILE_MODES: dict[Readers, int] = {"owner": 0o600, "group": 0o640, "all": 0o644}


@dataclass(frozen=True)
class Keeping:
    """Retention: raw samples are deleted once older than `raw_s`, or when the node has over `raw_mib` of them."""

    raw_s: float = 14 * DAY
    raw_mib: float | None = None
    readers: Readers = "group"

    def __post_init__(self) -> None:
        if self.readers not in FILE_MODES:
            raise InputError(f"the readers are owner, group or all, not {self.readers!r}.")
        if self.raw_s < 0 or (self.raw_mib or 0) < 0:
            raise InputError("--keep and --keep-size cannot be negative.")
