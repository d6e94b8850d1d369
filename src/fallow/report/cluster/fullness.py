"""The first answer of a report: how full the cluster was, or how much of it a group used."""

from typing import Any

import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.analysis.cluster.use import Use
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.units import counted, listed
from fallow.report.cluster.study import Study
from fallow.report.render.figures import Answer, duration, number, percent

# One figure is no answer where parts of at least this share of the hardware are this many points apart.
_NOTABLE_SHARE, _APART_PCT = 0.05, 25
_MOST_NAMED = 4


def how_full(study: Study) -> Answer:
    use, noun = study.use, RESOURCE_NOUNS[study.resource]
    question = "How full were the chosen partitions' nodes?" if study.filter.partitions else "How full was the cluster?"
    if study.is_of_group:
        question = "How much did the chosen jobs use?"
    if use is None:
        return Answer(question, "Unknown", "The log does not say when jobs ran.", None)
    hours = f"{number(use.used_hours)} {noun}-hours"
    if use.full_pct is None:
        why = "the cluster was down throughout" if use.capacity_hours else "the cluster's size is unknown"
        figure = hours if study.is_of_group else "Unknown"
        return Answer(question, figure, f"Jobs held {hours}, but {why}.", study.basis)
    if study.is_of_group:
        text = f"They held {percent(use.used_pct)} of {_hardware(study, use)}."
        text += f" All jobs together held {percent(use.full_pct)}."
        return _answer(question, hours, text, study.basis, study, use)
    figure = percent(use.full_pct)
    text = f"On average, jobs held {figure} of {_hardware(study, use)}."
    if use.unselected_hours:
        text += f" The chosen partitions' own jobs held {percent(use.used_pct)}."
    if parts := uneven_parts(study):
        figure = f"{percent(parts[-1]['full_pct'])} to {percent(parts[0]['full_pct'])}"
        text = f"{_split(study, parts)} {text.replace('On average', 'In all', 1)}"
    return _answer(question, figure, text, study.use_basis, study, use)


def _answer(question: str, figure: str, text: str, basis: str, study: Study, use: Use) -> Answer:
    """Hardware that was missing is set apart as a caveat, unless it was little."""
    absence, size = _absence(use), use.capacity or 0
    missing = (use.down_pct or 0) / 100 + abs((use.mean_capacity or 0) - size) / max(size, 1)
    inline, caveat = (absence, None) if missing < _NOTABLE_SHARE else (None, absence)
    return Answer(question, figure, text, basis, caveat, " ".join(filter(None, [inline, *_details(study, use)])))


def uneven_parts(study: Study) -> list[dict[str, Any]]:
    """The GPU types, or else the partitions, fullest first, if they differ too much for one figure."""
    types = study.by_gpu_type if study.resource == "gpus" else None
    for kind, table in (("type", types), ("partition", study.by_partition)):
        if table is not None:
            large = table.filter(pl.col("capacity") >= _NOTABLE_SHARE * pl.sum("capacity"))
            parts = large.sort("full_pct", descending=True).with_columns(kind=pl.lit(kind)).to_dicts()
            if parts and parts[0]["full_pct"] - parts[-1]["full_pct"] >= _APART_PCT:
                return parts
    return []


def _split(study: Study, parts: list[dict[str, Any]]) -> str:
    shown, noun = parts if len(parts) <= _MOST_NAMED else [parts[0], parts[-1]], RESOURCE_NOUNS[study.resource]
    sentences = []
    for part in shown:
        size, name = number(part["capacity"]), part["name"] or "untyped"
        which = (
            f"The {size} {name} GPUs" if part["kind"] == "type" else f"The {size} {noun}s of {listed(name.split(','))}"
        )
        wait = "" if part["mean_wait_s"] is None else f", with a mean wait of {duration(part['mean_wait_s'])}"
        sentences.append(f"{which} were {percent(part['full_pct'])} full{wait}.")
    return " ".join(sentences)


def _hardware(study: Study, use: Use) -> str:
    noun, size = RESOURCE_NOUNS[use.resource], use.capacity or 0
    if use.down_pct or abs((use.mean_capacity or 0) - size) > 1e-3:
        return f"the {noun}s that were up"
    return f"{'an inferred' if study.cluster_origin == 'inferred' else 'the'} {counted(size, noun)}"


def _details(study: Study, use: Use) -> list[str]:
    noun, whose, texts = RESOURCE_NOUNS[use.resource], "these jobs" if use.unselected_hours else "jobs", []
    if use.reserved_hours:
        texts.append(f"Reservations kept {percent(use.pct_of_up(use.reserved_hours))} unused.")
    if use.idle_wanted_pct:
        texts.append(f"Another {percent(use.idle_wanted_pct)} stood idle while {whose} waited for {noun}s.")
    if spare := study.preemptible:
        texts.append(f"Preemptible work was {percent(spare.hours_pct)} of what {whose} held.")
    cpus = next((pool for pool in (study.pricing.sides if study.pricing else ()) if pool.name == CPU_POOL), None)
    if cpus and use.resource == "gpus" and not study.is_of_group:
        texts.append(f"The nodes without GPUs were {percent(cpus.duty_pct)} full.")
    elif (other := study.other_use) and other.used_pct is not None:
        texts.append(f"Of the {RESOURCE_NOUNS[other.resource]}s, {whose} held {percent(other.used_pct)}.")
    return texts


def _absence(use: Use) -> str | None:
    noun, size, texts = RESOURCE_NOUNS[use.resource], use.capacity or 0, []
    if abs((use.mean_capacity or 0) - size) > 1e-3:
        texts.append(
            f"The cluster changed: it had {counted(size, noun)} at the end, and {number(use.mean_capacity)} on average."
        )
    if use.down_pct:
        states = {"down": use.down_hours, "under maintenance": use.maintenance_hours}
        how = " or ".join(state for state, hours in states.items() if hours)
        texts.append(
            f"Of {'those' if texts else 'the ' + counted(size, noun)}, {percent(use.down_pct)} were {how} on average."
        )
    return " ".join(texts) or None
