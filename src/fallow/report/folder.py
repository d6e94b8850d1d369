"""The files of a recommendation's folder."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fallow.model.units import DAY, HOUR, MINUTE
from fallow.recommend import table
from fallow.recommend.advice import Recommendation
from fallow.recommend.changes import span
from fallow.recommend.configuration import HOOK
from fallow.report import advice, figures
from fallow.report.output import as_record, record_json
from fallow.report.wording import BANNERS

DATA, NOTE = "recommendation.json", "NOTE.md"
LINES, COMMANDS, UNDO = "slurm-changes.conf", "sacctmgr.sh", "undo.txt"
MODULE, HOOK_LINES = "fallow.lua", "job_submit-lines.txt"
# DATA comes first: it marks the folder as Fallow's.
FILE_NAMES = (DATA, LINES, COMMANDS, UNDO, MODULE, table.FILE_NAME, HOOK_LINES, NOTE)


def recommendation_record(result: Recommendation) -> dict[str, Any]:
    """The comparison's fields stand at the top level."""
    own = as_record(result, without=("comparison", "table", "configuration"))
    configuration = result.configuration and as_record(result.configuration, without=("module",))
    return as_record(result.comparison) | {"configuration": configuration} | own


def folder_files(result: Recommendation) -> dict[str, str]:
    texts = {DATA: record_json(recommendation_record(result)), NOTE: _note(result)}
    if (configuration := result.configuration) is None:
        return texts
    if configuration.lines:
        texts[LINES] = _lines("# Each line replaces the one with its key in slurm.conf.", *configuration.lines)
    if configuration.commands:
        texts[COMMANDS] = _lines("#!/bin/sh -e", *configuration.commands)
    undo_commands = (f"# Run: {command}" for command in configuration.undo_commands)
    texts[UNDO] = _lines("# The old values, for slurm.conf.", *configuration.undo_lines, *undo_commands)
    if configuration.module and result.table:
        texts |= {MODULE: configuration.module, table.FILE_NAME: result.table.text, HOOK_LINES: _lines(*HOOK)}
    return texts


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)


def _note(result: Recommendation) -> str:
    """It holds no name from the log, so nothing in it needs escaping."""
    environment = Environment(
        loader=PackageLoader("fallow.report"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": figures.duration, "change": figures.change, "number": figures.number}
    return (
        environment.get_template("note.md").render(
            result=result,
            comparison=result.comparison,
            best=result.comparison.winner,
            configuration=result.configuration,
            answer=advice.best_change(result.comparison, result.resource),
            advice=advice,
            banners=[BANNERS[trait] for trait in sorted(result.traits)],
            warnings=[notice.text for notice in result.notices if notice.level == "warning"],
            hook=HOOK,
            refresh=span(result.refresh_s),
            schedule=_cron_schedule(result.refresh_s),
        )
        + "\n"
    )


def _cron_schedule(every_s: int) -> str:
    """At least that often."""
    if every_s < HOUR:
        return f"*/{every_s // MINUTE} * * * *"
    return "0 0 * * *" if every_s >= DAY else "0 * * * *" if every_s < 2 * HOUR else f"0 */{every_s // HOUR} * * *"
