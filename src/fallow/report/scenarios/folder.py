"""The files of the folders that `recommend` and `whatif` write."""

import shlex
from functools import partial
from typing import Any

from jinja2 import PackageLoader

from fallow.model.units import DAY, HOUR, MINUTE
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.recommendation import Recommendation
from fallow.recommend.slurm_files import table
from fallow.recommend.slurm_files.configuration import Configuration
from fallow.recommend.slurm_files.folders import Folder
from fallow.recommend.slurm_files.submit_module import HOOK
from fallow.recommend.slurm_files.writing import SlurmFiles
from fallow.recommend.whatif import WhatIf
from fallow.replay.changes.base import span
from fallow.replay.prediction import REFRESH_S
from fallow.report.render.figures import BANNERS
from fallow.report.render.output import as_record, record_json
from fallow.report.render.templating import templates
from fallow.report.scenarios import advice, plan, policy, sharing, whatif
from fallow.system.text import printable

DATA, WHAT_IF, SCENARIO, NOTE = "recommendation.json", "whatif.json", "scenario.json", "NOTE.md"
LINES, COMMANDS, UNDO = "slurm-changes.conf", "sacctmgr.sh", "undo.txt"
SETTINGS = "fallow-settings.toml"
MODULE, HOOK_LINES = "fallow.lua", "job_submit-lines.txt"
SHARING, SHARD_GRES, SHARD_LINES = "SHARING.md", "shards-gres.conf", "shards-slurm.conf"
# The JSON comes first: it marks the folder as Fallow's.
FILE_NAMES = (
    *(DATA, WHAT_IF, SCENARIO, LINES, COMMANDS, SETTINGS, UNDO, MODULE, table.FILE_NAME, HOOK_LINES),
    *(SHARD_GRES, SHARD_LINES, SHARING, NOTE),
)
# These name no user. Once copied to /etc/slurm, they must be readable for slurmctld and for every Slurm command.
READ_BY_SLURM = (MODULE, HOOK_LINES, LINES, SHARD_GRES, SHARD_LINES)
_REPLACES = "# Each line replaces the setting with its key in slurm.conf."
_ADDS = "# But a line for a node or a partition is a new one. Add it beside the others."


def recommendation_record(result: Recommendation) -> dict[str, Any]:
    """The recommendation as plain data, with the comparison's fields at the top level."""
    own = as_record(result, without=("comparison", "table", "configuration", "sharing_module", "folders"))
    configuration = result.configuration and as_record(result.configuration, without=("module",))
    return as_record(result.comparison) | {"configuration": configuration} | own


def whatif_record(result: WhatIf) -> dict[str, Any]:
    return as_record(result, without=("folders", "table"))


def recommendation_folders(result: Recommendation) -> dict[str, dict[str, str]]:
    """The texts of each folder's files, by its path."""
    comparison, files = (
        result.comparison,
        SlurmFiles(result.configuration, result.shards, result.sharing_module, result.missing),
    )
    note = partial(
        _note,
        result,
        files,
        comparison.baseline,
        comparison=comparison,
        best=comparison.winner,
        answer=advice.best_change(comparison, result.resource),
        told=sharing.told(comparison),
        plan=plan.told(result.plan, comparison, result.resource),
    )
    texts = {DATA: record_json(recommendation_record(result)), NOTE: note("note.md"), **_for_slurm(files, result.table)}
    texts |= {SHARING: note("sharing.md")} if result.shards else {}
    return {"": texts} | {folder.path: _of_scenario(result, folder, comparison.baseline) for folder in result.folders}


def whatif_folders(result: WhatIf) -> dict[str, dict[str, str]]:
    own = {folder.path: _of_scenario(result, folder, result.baseline) for folder in result.folders}
    return {"": {WHAT_IF: record_json(whatif_record(result))}} | own


def _of_scenario(result: Recommendation | WhatIf, folder: Folder, today: ScenarioResult) -> dict[str, str]:
    files = folder.files
    note = partial(_note, result, files, today, folder=folder, scenario=folder.scenario, told=None)
    texts = {SCENARIO: record_json(as_record(folder.scenario)), NOTE: note("scenario.md")}
    return texts | _for_slurm(files, result.table) | ({SHARING: note("sharing.md")} if files.shards else {})


def _for_slurm(files: SlurmFiles, run_times: table.Table | None) -> dict[str, str]:
    texts: dict[str, str] = {}
    if files.module and run_times:
        texts |= {MODULE: files.module, table.FILE_NAME: run_times.text, HOOK_LINES: _lines(*HOOK)}
    if shards := files.shards:
        on_nodes = (
            f"# On the line of NodeName={new.nodes}, add ,{new.gres} to the end of Gres=" for new in shards.node_gres
        )
        texts[SHARD_GRES] = _lines("# Add these to gres.conf, on the controller and the nodes.", *shards.gres_lines)
        texts[SHARD_LINES] = _lines(_REPLACES, *shards.lines, *on_nodes)
    if (configuration := files.configuration) is None or not (
        configuration.undo_lines or configuration.commands or configuration.module
    ):
        return texts
    if configuration.settings:
        texts[SETTINGS] = _lines(
            "# For the table [notify] of Fallow's settings, in place of any with the same key.", *configuration.settings
        )
    if configuration.lines:
        adds = [_ADDS] * any(line.startswith(("NodeName=", "PartitionName=")) for line in configuration.lines)
        texts[LINES] = _lines(_REPLACES, *adds, *configuration.lines)
    if configuration.commands:
        texts[COMMANDS] = _script(configuration)
    undo_commands = (f"# Run: {command}" for command in configuration.undo_commands)
    texts[UNDO] = _lines("# The old values, for slurm.conf.", *configuration.undo_lines, *undo_commands)
    return texts


def _script(configuration: Configuration) -> str:
    """The sacctmgr script. It first checks that no cluster has joined the database since the listing was saved."""
    return _lines(
        "#!/bin/sh",
        "set -e",
        "# A QOS belongs to every cluster of the accounting database.",
        f'if [ "$(sacctmgr -nP show cluster format=Cluster)" != {shlex.quote(configuration.cluster or "")} ]; then',
        '  echo "Nothing was changed: the accounting database does not hold this cluster alone." >&2',
        "  exit 1",
        "fi",
        *configuration.commands,
    )


def _code(name: str) -> str:
    return "`" + printable(name).replace("`", "'") + "`"


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)


def _note(
    result: Recommendation | WhatIf, files: SlurmFiles, today: ScenarioResult, template: str, **values: object
) -> str:
    """Renders a Markdown note. The site's names appear only inside code spans."""
    note = templates(loader=PackageLoader("fallow.report")).get_template(template)
    refresh_s = result.refresh_s if isinstance(result, Recommendation) else REFRESH_S
    text = note.render(
        values,
        result=result,
        today=today,
        **files._asdict(),
        whatif=whatif,
        not_isolated=sharing.NOT_ISOLATED,
        advice=advice,
        policy=policy,
        code=_code,
        banners=[BANNERS[trait] for trait in sorted(result.traits)],
        warnings=[notice.text for notice in result.notices if notice.level == "warning"],
        hook=HOOK,
        refresh=span(refresh_s),
        schedule=_cron_schedule(refresh_s),
    )
    return text.rstrip() + "\n"


def _cron_schedule(every_s: int) -> str:
    """A cron schedule that runs at least every `every_s` seconds."""
    if every_s < HOUR:
        return f"*/{every_s // MINUTE} * * * *"
    return "0 0 * * *" if every_s >= DAY else "0 * * * *" if every_s < 2 * HOUR else f"0 */{every_s // HOUR} * * *"
