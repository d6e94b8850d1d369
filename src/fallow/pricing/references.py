"""What others have published about GPUs and their prices."""

import re
from dataclasses import dataclass
from math import inf
from statistics import median


@dataclass(frozen=True)
class Published:
    """`dated` is null where the source gives no date."""

    centre: str
    model: str | None
    su_per_gpu_hour: float
    dated: str | None
    source: str


_TACC, _ACCESS = "user documentation, from node rates", "exchange calculator, second-hand"
PUBLISHED = (
    Published("NCI Gadi", "V100", 18, None, "queue limits"),
    Published("ACCESS", "V100", 53.8, "2026-04", _ACCESS),
    Published("ACCESS", "A100", 66.7, "2026-04", _ACCESS),
    Published("CU Boulder Alpine", "A100", 108.6, "2026-08", "documentation"),
    Published("TACC Lonestar6", "A100", 128, "2026-08", _TACC),
    Published("NERC", "A100", 139, None, "public rates file"),
    Published("NHR@ZIB", "A100", 150, None, "user wiki"),
    Published("TACC Stampede3", "H100", 48, "2026-08", _TACC),
    Published("ACCESS", "H100", 107.7, "2026-04", _ACCESS),
    Published("TACC Lonestar6", "H100", 384, "2026-08", _TACC),
    Published("ACCESS", "H200", 200, "2026-04", _ACCESS),
    Published("CU Boulder Alpine", "H200", 370.4, "2026-08", "documentation"),
    Published("NREL Kestrel", None, 260, None, "allocation units, from node rates"),
)
# The Digital Research Alliance of Canada's blend of 40% FP32, 40% FP16 and 20% memory. An A100 has 40 GB unless named.
_SCORES = {"V100": 2.6, "A100": 4.0, "H100": 12.2}
_A100_80_SCORE = 4.8
SU_A_POINT = median(rate.su_per_gpu_hour / _SCORES[rate.model] for rate in PUBLISHED if rate.model in _SCORES)


def model_of(gpu_type: str) -> str | None:
    found = re.search(r"(?<![a-z])(?:tesla|nvidia)?([vah]100|h200)(?!\d)", gpu_type.lower())
    return found[1].upper() if found else None


def score_of(gpu_type: str) -> float | None:
    model = model_of(gpu_type)
    return _A100_80_SCORE if model == "A100" and re.search(r"\D80", gpu_type) else _SCORES.get(model or "")


def is_faster(gpu_type: str, other: str) -> bool:
    """Whether the first is known to be the faster model. An H200 has no score, and is an H100 with faster memory."""
    own, theirs = (inf if model_of(name) == "H200" else score_of(name) for name in (gpu_type, other))
    return bool(own and theirs and own > theirs)


def published_for(gpu_type: str) -> tuple[Published, ...]:
    """The published rates for the GPU's model, or all rates if none names it."""
    return tuple(rate for rate in PUBLISHED if rate.model and rate.model == model_of(gpu_type)) or PUBLISHED
