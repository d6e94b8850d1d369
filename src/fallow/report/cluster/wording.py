"""The sentences about the record that the page and the terminal share."""

from dataclasses import replace

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.units import counted
from fallow.report.cluster.fullness import how_full
from fallow.report.cluster.study import Study
from fallow.report.cluster.work import how_idle
from fallow.report.render.figures import Answer, duration
from fallow.report.scenarios.advice import best_change, delivered, label
from fallow.report.scenarios.plan import QUESTION


def answers(study: Study) -> list[Answer]:
    """What the record says: how full, how idle inside jobs, and how long the wait."""
    return list(filter(None, [how_full(study), how_idle(study), _how_long(study)]))


def what_to_do(study: Study) -> Answer:
    """The answer about scheduling, or about the change that the study judges."""
    return delivered(study.delivery) if study.delivery else best_change(study.comparison, study.resource)


def in_place_of_a_plan(study: Study) -> Answer:
    """That answer without its replayed waits, which would stand beside the recorded one on the first screen."""
    answer, comparison = what_to_do(study), study.comparison
    if comparison and (best := comparison.winner):
        return replace(answer, text=f"{label(best, comparison, study.resource)}.", caveat=None)
    if comparison and comparison.reason == "poor_fit":
        text = "The replay does not match this cluster's recorded waits, so any gain could be its own error."
        answer = replace(answer, text=" ".join([text, *comparison.remedies[:1]]))
    return answer if study.delivery else replace(answer, question=QUESTION, caveat=None)


def _how_long(study: Study) -> Answer:
    question = "How long did people wait?"
    if study.waits is None:
        return Answer(question, "Unknown", "The log has no job with both a submit and a start time.", None)
    waits = study.waits.overall
    half = "Half started at once" if waits.median_wait_s < 1 else f"Half started within {duration(waits.median_wait_s)}"
    text = f"A job waited {duration(waits.mean_wait_s)} on average. {half}"
    text += f", and 1 in 20 waited over {duration(waits.p95_wait_s)}." if waits.jobs >= 20 and waits.p95_wait_s else "."
    more = ""
    if holders := study.waits.with_resource:
        more += f" Jobs with {RESOURCE_NOUNS[study.resource]}s waited {duration(holders.mean_wait_s)} on average."
    if (spare := study.preemptible) and spare.mean_wait_s is not None and spare.others_mean_wait_s is not None:
        more += f" Preemptible jobs waited {duration(spare.mean_wait_s)}"
        more += f", and the others {duration(spare.others_mean_wait_s)}."
    caveat = None
    if study.waits.still_waiting_jobs * 50 > waits.jobs:
        queued, so_far = counted(study.waits.still_waiting_jobs, "more job"), duration(study.waits.still_waiting_mean_s)
        caveat = f"That leaves out {queued} still waiting at the end, for {so_far} on average."
    return Answer(question, duration(waits.mean_wait_s), text, study.basis, caveat, more.strip())
