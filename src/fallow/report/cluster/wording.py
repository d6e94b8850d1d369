"""The sentences about the record that the page and the terminal share."""

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.units import counted
from fallow.report.cluster.fullness import how_full
from fallow.report.cluster.study import Study
from fallow.report.render.figures import Answer, duration
from fallow.report.scenarios.advice import best_change, delivered

BANNERS = {
    "generated": "This data is generated. No real cluster, job or person is behind any figure here.",
    "simulated_waits": "This log's start times and waits were made by a simulator. They are not measured.",
}


def answers(study: Study) -> tuple[Answer, Answer, Answer]:
    if study.delivery:
        return how_full(study), _how_long(study), delivered(study.delivery)
    return how_full(study), _how_long(study), best_change(study.comparison, study.resource)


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
    if (spare := study.preemptible) and spare.mean_wait_s is not None and spare.others_mean_wait_s is not None:
        text += f" Preemptible jobs waited {duration(spare.mean_wait_s)}"
        text += f", and the others {duration(spare.others_mean_wait_s)}."
    caveat = None
    if study.waits.still_waiting_jobs * 50 > waits.jobs:
        queued, so_far = counted(study.waits.still_waiting_jobs, "more job"), duration(study.waits.still_waiting_mean_s)
        caveat = f"That leaves out {queued} still waiting at the end, for {so_far} on average."
    return Answer(question, duration(waits.mean_wait_s), text, study.basis, caveat)
