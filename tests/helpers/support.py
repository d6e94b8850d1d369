"""Helpers that tests share."""

import base64
import gzip
import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fallow.cli import app

ROOT = Path(__file__).resolve().parents[2]
# Each command by the words that run it. A group's default command has the group's name.
COMMANDS = {
    name if name == word else f"{word} {name}": command
    for word, entry in typer.main.get_command(app).commands.items()
    for name, command in getattr(entry, "commands", {word: entry}).items()
}
CAPTURES = ROOT / "tests/data"
CENTRE = (CAPTURES / "centre/jobs.txt.gz", "--cluster", CAPTURES / "centre/slurm.conf", "--timezone", "UTC")
FULL = os.environ.get("FALLOW_TEST_FULL") == "1"
T0 = 1_767_225_600  # 2026-01-01T00:00:00Z
HOUR = 3600


def seeds(quick, full):
    return range(full if FULL else quick)


def public(name):
    path = Path(os.environ.get("FALLOW_TEST_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is absent; set FALLOW_TEST_DATA to the folder that holds it")
    return path


def made(name):
    """A GPU maker's own program or package."""
    if not (ROOT / "build" / name / "unpacked").exists():
        pytest.skip(f"needs {name}: make makers")
    return ROOT / "build" / name


def run(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], input=stdin)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--format", "json", **options).stdout)


def refusal(*arguments):
    """The message of a command that must refuse its input."""
    result = run(*arguments, status=2)
    assert result.stdout == ""
    return result.stderr


def undocumented(printed):
    """The names of fields in some JSON that docs/output.md does not mention."""
    fields = set(printed) if isinstance(printed, dict) else set()
    items = printed.values() if isinstance(printed, dict) else printed if isinstance(printed, list) else ()
    return (fields - _documented()).union(*map(undocumented, items))


@cache
def _documented():
    return set(re.findall(r"`(\w+)`", (ROOT / "docs/output.md").read_text()))


def sacct_row(number, submit=0, wait=0, run=HOUR, gpus=1, nodes=1, **changes):
    """A finished job as a dict of sacct's fields. Times count from T0."""
    start = T0 + submit + wait
    return {
        "JobID": number,
        "User": "u1",
        "Account": "a1",
        "Partition": "gpu",
        "State": "COMPLETED",
        "Submit": T0 + submit,
        "Eligible": T0 + submit,
        "Start": start,
        "End": start + run,
        "ElapsedRaw": run,
        "TimelimitRaw": 600,
        "AllocTRES": f"cpu={nodes}" + (f",gres/gpu={gpus}" if gpus else "") + f",node={nodes}",
        "JobName": "job",
    } | changes


def write_sacct(path, rows):
    path.write_text("".join("|".join(map(str, cells)) + "\n" for cells in (rows[0], *(row.values() for row in rows))))
    return path


def jobstats(busy_pcts, used_mib, cpu_s=None, host_mib=None):
    """An AdminComment, for one node with cards of 80 GiB."""
    minors = [str(minor) for minor in range(len(busy_pcts))]
    node = {
        "gpu_utilization": dict(zip(minors, busy_pcts, strict=True)),
        "gpu_used_memory": dict.fromkeys(minors, used_mib << 20),
        "gpu_total_memory": dict.fromkeys(minors, 80 << 30),
        "total_time": cpu_s,
        "used_memory": host_mib and host_mib << 20,
    }
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps({"nodes": {"g1": node}}).encode())).decode()
