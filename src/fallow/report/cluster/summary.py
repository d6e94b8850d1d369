"""The report on the terminal."""

from fallow.model.units import counted
from fallow.report.cluster import wording, work
from fallow.report.cluster.study import Study
from fallow.report.mpi.stored import mpi_answer
from fallow.report.render.terminal import answer_lines, banner_lines, scope_words
from fallow.report.scenarios import plan
from fallow.system.text import printable


def study_summary(study: Study) -> str:
    period = f", {study.period[0]:%Y-%m-%d} to {study.period[1]:%Y-%m-%d} (UTC)" if study.period else ""
    users = f" of {counted(study.users, 'user')}" if study.users else ""
    runs = f" in {counted(study.runs, 'run')}" if study.runs > study.jobs else ""
    facts = f"{counted(study.jobs, 'job')}{runs}{users}{scope_words(study.filter, study.cluster_name)}{period}"
    lines = [*banner_lines(study.traits), printable(facts) + "\n", *map(answer_lines, wording.answers(study))]
    if steps := plan.told(study.plan, study.comparison, study.resource):
        lines.append(plan.plan_lines(steps))
    last = wording.what_to_do(study), work.how_idle_cores(study), mpi_answer(study.mpi) if study.mpi else None
    return "\n".join([*lines, *map(answer_lines, filter(None, last))]) + "\n"
