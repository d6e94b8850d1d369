"""One run against another: what changed, and what makes the two unlike."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from fallow.analysis.findings.host import LEAST_MEMORY_S
from fallow.analysis.findings.rules import CORE_RULES
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.model.units import HOUR

# A study as `fallow job` prints it in JSON, which is also what a portal answers.
Run = Mapping[str, Any]
_SHARES = ("sm_active_pct", "busy_pct")
_FIGURES = (
    *("run_s", "gpu_hours", "wasted_gpu_hours", *_SHARES, "gpu_memory_peak_mib", "energy_kwh"),
    *("core_hours", "cpu_cores", "host_memory_peak_mib", "step_memory_mib"),
)
# These add up only the time that was measured.
_SUMS = ("wasted_gpu_hours", "energy_kwh")
_LEAST_MEASURED_PCT = 80
_OF_HOST = {rule.name for rule in CORE_RULES}
_FINDINGS = dict.fromkeys(("rule", "title", "status"), pl.String) | dict.fromkeys(
    ("gpu_hours", "against", "core_hours", "against_core_hours"), pl.Float64
)


@dataclass(frozen=True)
class JobComparison:
    """docs/output.md describes the fields."""

    name: str
    against: str
    figures: pl.DataFrame
    findings: pl.DataFrame
    traits: frozenset[Trait]
    notices: tuple[Notice, ...]


def compare_runs(run: Run, other: Run, names: tuple[str, str]) -> JobComparison:
    named = list(zip(names, (run, other), strict=True))
    run, other = (_with_host(own, has_gpus=bool(run["gpu_hours"] or other["gpu_hours"])) for own in (run, other))
    rows = [_figure(name, run, other) for name in _FIGURES if run[name] is not None or other[name] is not None]
    schema = {"figure": pl.String} | dict.fromkeys(("value", "against", "change_pct", "change_points"), pl.Float64)
    warnings = [Notice("warning", f"{name}: {text}") for name, own in named for text in _doubts(own)]
    models = [sorted(_models(own)) for own in (run, other)]
    if all(models) and models[0] != models[1]:
        both = tuple(f"{name}: {', '.join(own)}" for name, own in zip(names, models, strict=True))
        warnings.append(Notice("warning", "The runs had different GPUs, which alone can change every figure.", both))
    return JobComparison(
        *names,
        figures=pl.DataFrame(rows, schema, orient="row"),
        findings=pl.DataFrame(list(_findings(run, other)), _FINDINGS, orient="row"),
        traits=frozenset((*run["traits"], *other["traits"])),
        notices=tuple(warnings),
    )


def _with_host(run: Run, *, has_gpus: bool) -> Run:
    job = run["job"] or {}
    held = job["cpus"] * run["run_s"] / HOUR if job.get("cpus") and run["run_s"] and not has_gpus else None
    return {
        **run,
        "gpu_hours": run["gpu_hours"] if has_gpus else None,
        "core_hours": held,
        "step_memory_mib": job.get("step_memory_mib"),
    }


def _figure(name: str, run: Run, other: Run) -> tuple[object, ...]:
    value, before = run[name], other[name]
    is_partial = name in _SUMS and min(own["measured_pct"] or 0 for own in (run, other)) < _LEAST_MEASURED_PCT
    if value is None or before is None or is_partial:
        return name, value, before, None, None
    if name in _SHARES:
        return name, value, before, None, round(value - before, 1)
    return name, value, before, round(100 * (value / before - 1), 1) if before else None, None


def _findings(run: Run, other: Run) -> Iterator[tuple[object, ...]]:
    """A finding counts as new or gone only if the run without it could have shown it."""
    now, before = ({found["rule"]: found for found in own["findings"]} for own in (run, other))
    is_alike = _evidence(run) == _evidence(other)
    for rule, found in (now | before).items():
        lacking, status = (other, "new") if rule in now else (run, "gone")
        could_show = is_alike and (
            lacking["state"] == "COMPLETED" and _is_long(lacking, rule) if rule in _OF_HOST else _is_judged(lacking)
        )
        status = "both" if rule in now and rule in before else status if could_show else "unknown"
        hours = (
            own[rule][name] if rule in own else None for name in ("gpu_hours", "core_hours") for own in (now, before)
        )
        yield rule, found["title"], status, *hours


def _is_long(run: Run, rule: str) -> bool:
    return rule != "unused_memory" or (run["run_s"] or 0) >= LEAST_MEMORY_S


def _evidence(run: Run) -> tuple[object, ...]:
    """What the rules had to go by: samples or which summary, SM activity, Slurm's record, and the host's use."""
    threads = (run["stalls"] or {}).get("thread_samples")
    kinds = run["sm_active_pct"], run["job"], run["cpu_cores"], threads, (run["job"] or {}).get("step_memory_mib")
    return bool(run["gpus"]) or run["measured_by"], *(kind is None for kind in kinds)


def _is_judged(run: Run) -> bool:
    if run["is_running"] or run["run_s"] is None:
        return False
    gpus = max(len(run["gpus"]), (run["job"] or {}).get("gpus") or 0)
    return bool(run["judged_gpus"] >= gpus)


def _models(run: Run) -> set[str]:
    return {gpu["gpu_model"] for gpu in run["gpus"] if gpu["gpu_model"]}


def _doubts(run: Run) -> Iterator[str]:
    if run["run_s"] is None:
        yield "It has not run."
    elif run["is_running"]:
        yield "It still runs, so its figures are of the time so far."
    elif run["state"] == "UNKNOWN":
        yield "It is a recording of part of a run, so its times and totals say little."
    elif run["state"] not in ("COMPLETED", None):
        yield f"It ended as {run['state']}, so it may have done less work."
    yield from run["warnings"]
