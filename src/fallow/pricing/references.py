"""What others have published about the price of a GPU-hour."""

from dataclasses import dataclass
from statistics import median

from fallow.model.gpu_models import model_of, score_of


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
SU_A_POINT = median(rate.su_per_gpu_hour / score for rate in PUBLISHED if (score := score_of(rate.model or "")))


def published_for(gpu_type: str) -> tuple[Published, ...]:
    """The published rates for the GPU's model, or all rates if none names it."""
    return tuple(rate for rate in PUBLISHED if rate.model and rate.model == model_of(gpu_type)) or PUBLISHED
