"""Published facts about models of GPU, found by the name of a site's type."""

import re
from typing import NamedTuple


class _Facts(NamedTuple):
    """`score` is the Digital Research Alliance of Canada's blend of 40% FP32, 40% FP16 and 20% memory.

    From NVIDIA's data sheets, `gib` is the least memory that the model is sold with, and `watts` its SXM card's power.
    """

    score: float | None
    gib: int
    watts: int


# Slowest first.
_MODELS = {
    "V100": _Facts(2.6, 16, 300),
    "A100": _Facts(4.0, 40, 400),
    "H100": _Facts(12.2, 80, 700),
    "H200": _Facts(None, 141, 700),
}
_A100_80_SCORE = 4.8


def model_of(gpu_type: str) -> str | None:
    found = re.search(r"(?<![a-z])(?:tesla|nvidia)?([vah]100|h200)(?!\d)", gpu_type.lower())
    return found[1].upper() if found and found[1].upper() in _MODELS else None


def score_of(gpu_type: str) -> float | None:
    model = model_of(gpu_type)
    if model == "A100" and re.search(r"\D80", gpu_type):
        return _A100_80_SCORE
    return _MODELS[model].score if model else None


def speed_of(gpu_type: str) -> float | None:
    """The score. An H200 has none, and is an H100 with faster memory."""
    return score_of("h100" if model_of(gpu_type) == "H200" else gpu_type)


def is_faster(gpu_type: str, other: str) -> bool:
    """Whether the first is known to be the faster."""
    own, theirs = ((speed_of(name) or 0, model_of(name) == "H200") for name in (gpu_type, other))
    return bool(theirs[0]) and own > theirs


def memory_mib_of(gpu_type: str) -> int | None:
    """From a name such as a100_80gb, or else the model's least."""
    model, named = model_of(gpu_type), re.search(r"[-_](\d{2,3})g(?:b|$)", gpu_type)
    return 1024 * int(named[1]) if named else 1024 * _MODELS[model].gib if model else None


def watts_of(gpu_type: str) -> int | None:
    return _MODELS[model].watts if (model := model_of(gpu_type)) else None
