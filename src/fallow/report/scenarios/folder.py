"""The files of a recommendation's folder."""

import shlex
from typing import Any

from jinja2 import PackageLoader

from fallow.model.units import DAY, HOUR, MINUTE
from fallow.recommend.recommendation import Recommendation
from fallow.recommend.slurm_files import table
from fallow.recommend.slurm_files.configuration import Configuration
from fallow.recommend.slurm_files.submit_module import HOOK
from fallow.replay.changes.base import span
from fallow.report.cluster.wording import BANNERS
from fallow.report.render.output import as_record, record_json
from fallow.report.render.templating import templates
from fallow.report.scenarios import advice, policy, sharing
from fallow.system.text import printable

DATA, NOTE = "recommendation.json", "NOTE.md"
LINES, COMMANDS, UNDO = "slurm-changes.conf", "sacctmgr.sh", "undo.txt"
MODULE, HOOK_LINES = "fallow.lua", "job_submit-lines.txt"
SHARING, SHARD_GRES, SHARD_LINES = "SHARING.md", "shards-gres.conf", "shards-slurm.conf"
# DATA comes first: it marks the folder as Fallow's.
FILE_NAMES = (DATA, LINES, COMMANDS, UNDO, MODULE, table.FILE_NAME, HOOK_LINES, SHARD_GRES, SHARD_LINES, SHARING, NOTE)
# These name no user. Once copied to /etc/slurm, they must be readable for slurmctld and for every Slurm command.
READ_BY_SLURM = (MODULE, HOOK_LINES, LINES, SHARD_GRES, SHARD_LINES)
_REPLACES = "# Each line replaces the setting with its key in slurm.conf."


def recommendation_record(result: Recommendation) -> dict[str, Any]:
    """The recommendation as plain data, with the comparison's fields at the top level."""
    own = as_record(result, without=("comparison", "table", "configuration", "sharing_module"))
    configuration = result.configuration and as_record(result.configuration, without=("module",))
    return as_record(result.comparison) | {"configuration": configuration} | own


def folder_files(result: Recommendation) -> dict[str, str]:
    texts = {DATA: record_json(recommendation_record(result)), NOTE: _note(result, "note.md")}
    module = result.sharing_module or (result.configuration and result.configuration.module)
    if module and result.table:
        texts |= {MODULE: module, table.FILE_NAME: result.table.text, HOOK_LINES: _lines(*HOOK)}
    if shards := result.shards:
        on_nodes = (
            f"# On the line of NodeName={new.nodes}, add ,{new.gres} to the end of Gres=" for new in shards.node_gres
        )
        texts[SHARD_GRES] = _lines("# Add these to gres.conf, on the controller and the nodes.", *shards.gres_lines)
        texts[SHARD_LINES] = _lines(_REPLACES, *shards.lines, *on_nodes)
        texts[SHARING] = _note(result, "sharing.md")
    if (configuration := result.configuration) is None:
        return texts
    if configuration.lines:
        texts[LINES] = _lines(_REPLACES, *configuration.lines)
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


def _note(result: Recommendation, template: str) -> str:
    """Renders a Markdown note. The site's names appear only inside code spans."""
    note = templates(loader=PackageLoader("fallow.report")).get_template(template)
    text = note.render(
        result=result,
        comparison=result.comparison,
        best=result.comparison.winner,
        configuration=result.configuration,
        answer=advice.best_change(result.comparison, result.resource),
        advice=advice,
        policy=policy,
        code=_code,
        told=sharing.told(result.comparison),
        banners=[BANNERS[trait] for trait in sorted(result.traits)],
        warnings=[notice.text for notice in result.notices if notice.level == "warning"],
        hook=HOOK,
        refresh=span(result.refresh_s),
        schedule=_cron_schedule(result.refresh_s),
    )
    return text.rstrip() + "\n"


def _cron_schedule(every_s: int) -> str:
    """A cron schedule that runs at least every `every_s` seconds."""
    if every_s < HOUR:
        return f"*/{every_s // MINUTE} * * * *"
    return "0 0 * * *" if every_s >= DAY else "0 * * * *" if every_s < 2 * HOUR else f"0 */{every_s // HOUR} * * *"
