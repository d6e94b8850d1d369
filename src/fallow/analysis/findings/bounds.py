"""What limits a GPU that is kept at work. The thresholds are set between workloads that were recorded on an H100."""

from collections.abc import Collection
from dataclasses import dataclass

from fallow.analysis.findings.base import KEPT_WAITING, Facts

KEPT_BUSY_PCT, HARD_SM_PCT = 80, 60
# Memory rarely gives over 90% of its peak.
BANDWIDTH_BOUND_PCT, _BANDWIDTH_SPARE_PCT, _TENSOR_BOUND_PCT = 65, 45, 50
# Launches are the limit if the GPU never rests, but is seldom busy, with kernels that leave most SMs out.
_SMALL_KERNELS_PCT, _MOST_AT_REST_PCT, _LAUNCHING_CORES = 50, 10, 0.5
_HOST_BOUND_PCT = 70


@dataclass(frozen=True)
class Verdict:
    bound_by: str
    title: str
    evidence: str
    remedy: str


def verdict_of(run: Facts, rules: Collection[str]) -> Verdict | None:
    """None where the metrics support no verdict, or a finding in `rules` already says what holds the GPU up."""
    busy, sms, bandwidth = run["working_busy_pct"], run["working_sm_pct"], run["working_bandwidth_pct"]
    if not run["is_whole"] or None in (busy, sms) or {*KEPT_WAITING, "few_sms", "idle_memory"} & {*rules}:
        return None
    seen = f"While at work it was {busy:.0f}% busy, and then {max(1, sms):.0f}% of its SMs were active"
    if busy < KEPT_BUSY_PCT:
        is_steady = run["between_bursts_pct"] is not None and run["between_bursts_pct"] <= _MOST_AT_REST_PCT
        if is_steady and sms >= _SMALL_KERNELS_PCT and busy < _HOST_BOUND_PCT:
            evidence = f"{seen}: its kernels fill it, but it waits between them, for less than a sample each time."
            remedy = (
                "Shorten what the CPU does between steps, or do it while the GPU works. Avoid needless synchronisation."
            )
            return Verdict("host", "Bound by the host", evidence, remedy)
        if not (is_steady and sms < _SMALL_KERNELS_PCT and (run["cpu_cores"] or 0) >= _LAUNCHING_CORES):
            return None
        evidence = f"{seen}: small kernels, with gaps in which the CPU prepares the next."
        remedy = "Launch fewer and larger kernels: larger batches, fused kernels (torch.compile) or CUDA graphs."
        return Verdict("launches", "Bound by kernel launches", evidence, remedy)
    if bandwidth is None or (sms < HARD_SM_PCT and bandwidth < BANDWIDTH_BOUND_PCT):
        return None
    evidence = f"{seen}, with {min(100, bandwidth):.0f}% of its memory's bandwidth in use."
    if bandwidth >= BANDWIDTH_BOUND_PCT:
        remedy = (
            "To go faster, move fewer bytes: fuse kernels, or use lower precision. A GPU with faster memory helps too."
        )
        return Verdict("memory_bandwidth", "Bound by memory bandwidth", evidence, remedy)
    if bandwidth < _BANDWIDTH_SPARE_PCT or (run["working_tensor_pct"] or 0) >= _TENSOR_BOUND_PCT:
        remedy = "The GPU is the limit. To go faster takes better kernels, lower precision, or more or faster GPUs."
        return Verdict("compute", "Bound by compute", evidence, remedy)
    remedy = "The GPU is the limit, and neither of the two alone. Fused kernels and lower precision ease both."
    return Verdict("both", "Bound by compute and memory bandwidth", evidence, remedy)
