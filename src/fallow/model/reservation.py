"""An advance reservation of nodes or cores."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reservation:
    """Times are Unix seconds. `nodes` and `flags` are None where the listing lacks them."""

    name: str
    start: int
    end: int
    cpus: int
    gpus: int
    nodes: tuple[str, ...] | None = None
    flags: tuple[str, ...] | None = None

    @property
    def is_maintenance(self) -> bool:
        return "MAINT" in (self.flags or ())
