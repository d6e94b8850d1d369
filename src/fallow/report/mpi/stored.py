"""The MPI summaries of a store's jobs, in words."""

from fallow.analysis.mpi.waits import MpiWaits
from fallow.model.units import counted
from fallow.report.render.figures import Answer, core_time, percent, span
from fallow.system.text import printable

_SHOWN = 5


def launch_sentences(waits: MpiWaits) -> list[str]:
    """One sentence for each of the job's launches that waited most."""
    sentences = []
    for row in waits.launches.head(_SHOWN).to_dicts():
        text = f"{counted(row['ranks'], 'rank')} for {span(row['run_s'])}{'' if row['complete'] else ' (partial)'}: "
        text += f"{percent(row['wait_pct'])} waiting"
        text += f", most of all in {row['worst_site']}." if row["worst_site"] else "."
        text += f" Imbalance: {row['imbalance']}."
        if row["guest_core_hours"] is None:
            text += f" {percent(row['reclaimable_pct'])} of the time could be reclaimed."
        else:
            text += f" Guests got {core_time(row['guest_core_hours'])}."
        sentences.append(printable(text))
    more = waits.launches.height - _SHOWN
    return sentences + [f"And {more:,} more."] * (more > 0)


def mpi_answer(waits: MpiWaits) -> Answer:
    text = (
        f"{counted(waits.jobs, 'job')} profiled {core_time(waits.core_hours)}, of which {percent(waits.wait_pct)} was "
        f"waiting. Waits long enough to reclaim come to {core_time(waits.reclaimable_core_hours)}"
    )
    text += f", and guests got {core_time(waits.guest_core_hours)}." if waits.guest_core_hours else "."
    caveat = "This covers only launches that Fallow profiled, as their jobs reported them."
    return Answer("How long do MPI ranks wait?", percent(waits.wait_pct), text, "measured", caveat)
