"""The sentences about the record that the page and the terminal share."""

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.units import counted
from fallow.report.cluster.study import Study
from fallow.report.render.figures import Answer, duration, number, percent
from fallow.report.scenarios.advice import best_change, delivered

BANNERS = {
    "generated": "This data is generated. No real cluster, job or person is behind any figure here.",
    "simulated_waits": "This log's start times and waits were made by a simulator. They are not measured.",
}


def record_basis(study: Study) -> str:
    """The label for figures that come straight from the log."""
    return "generated" if "generated" in study.traits else "simulated" if study.traits else "measured"


def use_basis(study: Study) -> str:
    assumed = study.cluster_origin == "inferred" or (study.use is not None and study.waits is None)
    return "assumed" if assumed else record_basis(study)


def answers(study: Study) -> tuple[Answer, Answer, Answer]:
    if study.delivery:
        return _how_full(study), _how_long(study), delivered(study.delivery)
    return _how_full(study), _how_long(study), best_change(study.comparison, study.resource)


def _how_full(study: Study) -> Answer:
    question, use, noun = "How full was the cluster?", study.use, RESOURCE_NOUNS[study.resource]
    if use is None:
        return Answer(question, "Unknown", "The log does not say when jobs ran.", None)
    if use.used_pct is None or use.capacity is None:
        text = f"Jobs held {number(use.used_hours)} {noun}-hours, but the cluster's size is unknown."
        return Answer(question, "Unknown", text, record_basis(study))
    whose = "The chosen jobs" if use.unselected_hours else "Jobs"
    inferred = "an inferred " if study.cluster_origin == "inferred" else "its "
    text = f"{whose} held {percent(use.used_pct)} of {inferred}{counted(use.capacity, noun)} on average."
    if use.idle_wanted_pct:
        text += f" Another {percent(use.idle_wanted_pct)} stood idle while jobs waited for {noun}s."
    if (other := study.other_use) and other.used_pct is not None:
        text += f" They held {percent(other.used_pct)} of the {RESOURCE_NOUNS[other.resource]}s.".replace("They", whose)
    if (work := study.efficiency) and work.measured_gpu_hours:
        text += f" Held GPUs were idle for {percent(work.share_of_measured_pct('idle'))} of the time measured."
    return Answer(question, percent(use.used_pct), text, use_basis(study))


def _how_long(study: Study) -> Answer:
    question = "How long did people wait?"
    if study.waits is None:
        return Answer(question, "Unknown", "The log has no job with both a submit and a start time.", None)
    waits = study.waits.overall
    half = "Half started at once" if waits.median_wait_s < 1 else f"Half started within {duration(waits.median_wait_s)}"
    text = f"A job waited {duration(waits.mean_wait_s)} on average. {half}"
    text += f", and 1 in 20 waited over {duration(waits.p95_wait_s)}." if waits.jobs >= 20 and waits.p95_wait_s else "."
    if holders := study.waits.with_resource:
        text += f" Jobs with {RESOURCE_NOUNS[study.resource]}s waited {duration(holders.mean_wait_s)} on average."
    caveat = None
    if study.waits.still_waiting_jobs * 50 > waits.jobs:
        queued, so_far = counted(study.waits.still_waiting_jobs, "more job"), duration(study.waits.still_waiting_mean_s)
        caveat = f"That leaves out {queued} still waiting at the end, for {so_far} on average."
    return Answer(question, duration(waits.mean_wait_s), text, record_basis(study), caveat)
