"""What all commands share: start-up, output, errors and progress."""

import csv
import io
import re
import subprocess
import sys
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from helpers.support import CAPTURES, HOUR, T0, refusal, run, run_json, sacct_row, undocumented, write_sacct

import fallow
from fallow.model.progress import listening
from fallow.model.units import format_duration, parse_duration, parse_moment

LOG = CAPTURES / "slurm-24.11/sacct-P.txt"


@pytest.mark.parametrize("command", [[], ["report"], ["simulate"]])
def test_help_loads_no_heavy_library(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fallow", *command, "--help"], capture_output=True, text=True
    )
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert done.returncode == 0 and "Usage" in done.stdout and "typer" in loaded
    assert not loaded & {"polars", "numpy", "plotly", "jinja2", "ClusterShell"}


def test_output_has_the_agreed_fields():
    fields = "job_id user account partition name state submit eligible start end run_s time_limit_s nodes cpus gpus"
    assert list(run_json("jobs", LOG)[0])[:15] == fields.split()
    fields = "jobs mean_wait_s p99_wait_s mean_bounded_slowdown engine_s warnings"
    assert set(fields.split()) <= run_json("simulate", LOG).keys()
    assert set(fields.split()) <= set(run("simulate", LOG, "--format", "csv").stdout.split("\n")[0].split(","))


def test_the_reports_json_is_as_documented(tmp_path):
    assert undocumented([run_json("report", LOG, "--out", tmp_path / "r.html"), run_json("simulate", LOG)]) == set()


def test_a_lone_name_is_one_name():
    assert fallow.read_jobs(LOG, where=fallow.Filter(accounts="ml"), states="COMPLETED", sort="run_s").height == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: fallow.Filter(since="2026-01-05"),
        lambda: fallow.ReadOptions(date_order="x"),
        lambda: fallow.read_jobs([]),
        lambda: fallow.study_cluster(LOG, resource="gpu"),
    ],
)
def test_the_api_refuses_bad_arguments(call):
    with pytest.raises(fallow.InputError):
        call()


def test_every_export_loads():
    assert all(callable(getattr(fallow, name)) for name in fallow.__all__)


def test_jobs_are_filtered_and_sorted(tmp_path):
    rows = [
        sacct_row(9, wait=5),
        sacct_row(10, 5 * HOUR, 9, User="u2", State="FAILED"),
        sacct_row(11, 9 * HOUR, 7, Partition="a,b"),
    ]
    log = write_sacct(tmp_path / "log", rows)

    def ids(*options):
        return [int(job["job_id"]) for job in run_json("jobs", log, *options)]

    assert ids("--sort=-wait_s", "--limit", 2) == [10, 11]
    assert ids("--sort=-job_id") == [11, 10, 9]
    assert (
        ids("--user", "u2")
        == ids("--state", "failed")
        == ids("--since", T0 + 2 * HOUR, "--until", T0 + 6 * HOUR)
        == [10]
    )
    assert ids("--partition", "b") == ids("--since", "2026-01-01T16:00", "--timezone", "Asia/Tokyo") == [11]
    assert ids("--account", "none") == []


def test_names_stay_text_in_csv_and_on_the_terminal(tmp_path):
    names = ["=1+1", "+1", "-1", "@x", "[bold]x\x1b]0;title\x07"]
    log = write_sacct(tmp_path / "log", [sacct_row(n, JobName=name, User=name[:2]) for n, name in enumerate(names)])
    rows = list(csv.DictReader(io.StringIO(run("jobs", log, "--format", "csv").stdout)))
    assert [row["name"] for row in rows[:4]] == ["'=1+1", "'+1", "'-1", "'@x"] and rows[0]["user"] == "'=1"
    assert [job["name"] for job in run_json("jobs", log)] == names
    assert run("jobs", log).stdout.endswith("[bold]x\\x1b]0;title\\x07\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["jobs", "gone.txt"], "cannot read gone.txt"),
        (["jobs", LOG, "--sort", "colour"], "no column 'colour'"),
        (["jobs", LOG, "--since", "soonish"], "'soonish' is not a time"),
        (["jobs", LOG, "--since", "1d", "--until", "2d"], "earlier than"),
        (["simulate", LOG, "--policy", "best"], "fcfs, easy, conservative, easy++"),
        (["simulate", LOG, "--ageing", "long"], "not a duration"),
        (["simulate", LOG, "--gpus-per-node", 4], "need --nodes"),
        (["simulate", LOG, "--nodes", 0], "--nodes must be"),
        (["report", LOG, "--out", "gone/r.html"], "does not exist"),
        (["report", LOG, "--out", LOG], "is an input"),
        (["sql", "SELECT 1"], "--store"),
    ],
)
def test_bad_usage_names_the_cause(arguments, cause):
    assert cause in refusal(*arguments)


def test_without_a_source_or_slurm_it_says_what_to_do(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sacct is not on this machine" in refusal("jobs")


def test_a_failing_sacct_reports_its_command_status_and_errors(tmp_path, monkeypatch):
    (tmp_path / "sacct").write_text("#!/bin/sh\necho 'accounting storage is disabled' >&2\nexit 3\n")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "`sacct --helpformat` failed with status 3: accounting storage is disabled" in run("jobs", status=1).stderr


def test_long_work_reports_progress(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(n, submit=n * 7) for n in range(6000)])
    seen = []
    with listening(lambda task, fraction: seen.append((task, fraction))):
        fallow.simulate_policy(log)
    assert seen[0][0].startswith("Reading") and any(task == "Replaying easy" and 0 < done < 1 for task, done in seen)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("100ms", 0.1), ("90s", 90), ("1h30m", 5400), ("2d", 172_800), ("10", 600), ("10:30", 630), ("1:00:05", 3605),
     ("2-3", 183_600), ("1-00:10", 87_000), ("1 days 00:00:01", 86_401)],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_moments_and_formatted_durations():
    now, oslo = datetime(2026, 3, 1, tzinfo=UTC), ZoneInfo("Europe/Oslo")
    assert parse_moment("now-28days", oslo, now=now) == parse_moment("2026-02-01T01:00", oslo, now=now)
    assert [format_duration(s) for s in (0, 89, 90, 4405, 36_000, 289_741)] == [
        "0 s",
        "89 s",
        "1.5 min",
        "73 min",
        "10 h",
        "3.4 days",
    ]
