"""MIG profiles of the GPUs that have 7 compute slices and 8 of memory: A100, A800, H100, H800, H200 and B200."""

import math
import re
from dataclasses import dataclass

COMPUTE_SLICES, MEMORY_SLICES = 7, 8
MIG_GPUS = r"(?i)(^|[^a-z])([ah][18]00|g?h200|g?b200)($|[^0-9])"


@dataclass(frozen=True)
class Profile:
    """An instance takes `memory` neighbouring slices of memory, and can begin only at one of `starts`."""

    compute: int
    memory: int
    starts: tuple[int, ...]

    @property
    def per_gpu(self) -> int:
        """How many instances fit on a GPU that has no other profile."""
        return min(len(self.starts), COMPUTE_SLICES // self.compute)

    def name(self, gpu_mib: int) -> str:
        return f"{self.compute}g.{math.floor(math.ceil(gpu_mib / 1024) * self.memory / MEMORY_SLICES + 0.5)}gb"


# The 4g and 7g profiles are left out: only one fits on a GPU.
PROFILES = (
    Profile(1, 1, (0, 1, 2, 3, 4, 5, 6)),
    Profile(1, 2, (0, 2, 4, 6)),
    Profile(2, 2, (0, 2, 4)),
    Profile(3, 4, (0, 4)),
)


def may_have_mig(gpu_type: str) -> bool:
    """Whether GPUs of this type support MIG. One without a type is assumed to."""
    return not gpu_type or re.search(MIG_GPUS, gpu_type) is not None
