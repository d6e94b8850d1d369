"""The options of a sweep."""

from dataclasses import dataclass
from pathlib import Path

from fallow.model.errors import InputError
from fallow.pack.mps import MOST_CLIENTS


@dataclass(frozen=True)
class PackOptions:
    """`out` holds the logs and the journal. A command is measured over `settle_s` in which its memory does not grow.

    A Slurm job's other nodes are used too, unless `this_node`.
    """

    out: Path | None = None
    mps: bool = False
    retry_failed: bool = False
    max_per_gpu: int = 32
    settle_s: float = 3
    gpus_per_command: int = 1
    this_node: bool = False

    def __post_init__(self) -> None:
        most = MOST_CLIENTS if self.mps else 1024
        if not 1 <= self.max_per_gpu <= most:
            raise InputError(f"--max-per-gpu must be from 1 to {most}, not {self.max_per_gpu}.")
        if self.gpus_per_command < 1:
            raise InputError(f"--gpus-per-command must be 1 or more, not {self.gpus_per_command}.")
        if self.mps and self.gpus_per_command > 1:
            raise InputError(
                "a command with several GPUs has them to itself, so --mps would share nothing. Leave it out."
            )
