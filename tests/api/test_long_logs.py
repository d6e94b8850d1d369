"""What is done only for long logs changes no result, or says so. Here the sizes at which it begins are made small."""

import json
import math
import random
import re
from datetime import UTC, datetime

import polars as pl
import pytest
from helpers.busy_log import CLUSTER, OPTIONS, scheduled, submissions
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, T0, jobstats, run, run_json, sacct_row, write_sacct
from sacct_log import write_sacct_log

import fallow
from fallow.analysis.findings import facts
from fallow.formats.text import slicing
from fallow.model.jobs import compact
from fallow.pricing import audit
from fallow.recommend.evaluation import window


def alike(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(alike(first[key], second[key]) for key in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(alike, first, second))
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9) if isinstance(first, float) else first == second


def read(path):
    result = run("jobs", path, "--format", "json")
    return json.loads(result.stdout), sorted(result.stderr.splitlines())


def test_slices_give_the_whole_logs_jobs_and_notices(tmp_path, monkeypatch):
    write_sacct_log(generated := tmp_path / "generated", 5000, 3, 3000)
    header, *lines = generated.read_text().splitlines(keepends=True)
    for at in (900, 4000):
        lines[at] = lines[at].replace("|0:0|", "|0:0|never")
    generated.write_text("".join([header, *lines, *lines[:4]]))
    with_steps = (CAPTURES / "slurm-24.11/sacct-P.txt").read_text(errors="replace").splitlines(keepends=True)
    copies = (re.sub(r"^([0-9]+)(?=[_+.|])", rf"{nth}0\1", line) for nth in range(1, 9) for line in with_steps[1:])
    (steps := tmp_path / "steps").write_text("".join([with_steps[0], *copies]))
    (long_delimiter := tmp_path / "long delimiter").write_text(generated.read_text().replace("|", "|||"))
    for log in (generated, long_delimiter, steps):
        whole = read(log)
        with monkeypatch.context() as patch:
            patch.setattr(slicing, "SLICE_BYTES", log.stat().st_size // 5)
            patch.setattr(compact, "MANY_ROWS", 2)
            patch.setattr("fallow.formats.jobs.sacct.normalise", None)
            assert read(log) == whole
    assert any("job steps" in line for line in whole[1])


def test_batches_and_compact_columns_give_the_same_report(tmp_path, monkeypatch):
    """With samples, Jobstats' summaries, a run that has no record, and jobs that strand GPUs."""
    rng, rows = random.Random(0), []
    for number in range(1, 41):
        held = f"billing=9,cpu={rng.choice([1, 1, 30])},gres/gpu:h100=1,gres/gpu=1,mem=4G,node=1"
        comment = jobstats([rng.choice([0, 20, 90])], 9000) if number % 3 else ""
        names = {"User": f"u{number % 4}", "NodeList": f"g{number % 2}", "AdminComment": comment, "AllocTRES": held}
        rows.append(sacct_row(number, number * HOUR // 4, 0, HOUR, **names))
    samples = (recording(number, number * HOUR // 4, 60, [gpu(number)], "g1", number % 4) for number in (3, 21, 39, 99))
    store = fill(tmp_path / "store", *samples)
    (tmp_path / "nodes").write_text("NodeName=g[0-1] CPUs=32 RealMemory=64000 Gres=gpu:h100:4\n")
    run("import", write_sacct(tmp_path / "log", rows), "--store", store, "--cluster", tmp_path / "nodes")

    def results():
        study = run_json("report", store, "--out", tmp_path / "page.html")
        study = json.loads(json.dumps(study), object_hook=lambda fields: fields | {"engine_s": None})
        return [study, run_json("jobs", store), run_json("price", store, "--speedup", 30)]

    whole = results()
    assert {"strands_gpus", "idle_memory"} <= {finding["rule"] for finding in whole[0]["efficiency"]["findings"]}
    for module in (facts, audit):
        monkeypatch.setattr(module, "BATCH_JOBS", 11)
    monkeypatch.setattr(compact, "MANY_ROWS", 2)
    assert alike(results(), whole)


def test_compacting_keeps_every_value(monkeypatch):
    monkeypatch.setattr(compact, "MANY_ROWS", 2)
    moment, long = datetime.fromtimestamp(T0, UTC), "longer than twelve bytes"
    columns = {"same": [moment] * 200, "late": [1] * 199 + [2], "gaps": [long, None] * 100, "none": [None] * 200}
    frame = pl.DataFrame(columns).cast({"same": pl.Datetime("ms", "UTC"), "none": pl.String})
    for found in (compact.compacted(frame), compact.stacked([frame[:50], frame[50:]])):
        assert found.schema == frame.schema and found.equals(frame)


def test_a_search_replays_the_latest_jobs_and_says_so(tmp_path, monkeypatch):
    log = scheduled(submissions(1, count=600), tmp_path / "log")
    monkeypatch.setattr(window, "MOST_JOBS", 200)
    monkeypatch.setattr(window, "FEWEST_DAYS", 0)
    command = "report", log, *CLUSTER, "--out", tmp_path / "page.html"
    cut = run_json(*command)
    (since,) = re.findall(r"replays cover its [0-9]+ jobs from (\S+) on", " ".join(cut["notes"]))
    asked = run_json(*command, "--since", since)
    assert cut["jobs"] == 600 > asked["jobs"] >= 200 and not any("The log is long" in note for note in asked["notes"])
    assert cut["comparison"]["baseline"]["mean_wait_s"] == pytest.approx(asked["comparison"]["baseline"]["mean_wait_s"])
    assert fallow.simulate_policy(log).stats.jobs == 600


def test_summaries_read_a_day_at_a_time_give_the_same_figures_as_read_whole(tmp_path, monkeypatch):
    """Job n starts 3 minutes before the end of day n, with n in 10 of its SMs at work. Job 9 has no record."""
    starts = {n: (n + 1) * 24 * HOUR - 180 for n in (1, 2, 3, 4, 9)}
    store = fill(tmp_path / "store", *(recording(n, at, 360, [gpu(10 * n)]) for n, at in starts.items()))
    log = write_sacct(tmp_path / "log", [sacct_row(n, starts[n], 0, 360, NodeList="g1") for n in range(1, 5)])
    run("import", log, "--store", store, "--nodes", 1, "--gpus-per-node", 1)

    def results():
        efficiency = run_json("report", store, "--out", tmp_path / "page.html")["efficiency"]
        runs = run_json("sql", "SELECT * FROM usage ORDER BY job_id", "--store", store)
        return [efficiency, run_json("jobs", store, "--sort", "job_id"), run_json("usage", store), runs]

    whole = efficiency, jobs, _, runs = results()
    assert (round(efficiency["measured_pct"]), [job["sm_active_pct"] for job in jobs]) == (100, [10, 20, 30, 40])
    assert [found["gpu_hours"] for found in runs] == pytest.approx([0.1] * 5)
    monkeypatch.setattr("fallow.store.daily_files.BATCH_ROWS", 1)
    assert alike(results(), whole)


def test_less_capacity_is_not_replayed_where_the_queue_would_never_drain(tmp_path, monkeypatch):
    monkeypatch.setattr("fallow.recommend.evaluation.capacity.LONG_LOG_JOBS", 100)
    for load, replayed in ((0.6, True), (0.92, False)):
        log = scheduled(submissions(1, count=300, load=load), tmp_path / "log")
        study = fallow.study_cluster(log, cluster=OPTIONS)
        assert any(scenario.name.startswith("capacity -") for scenario in study.comparison.scenarios) == replayed
        assert any("Not replayed: less capacity" in notice.text for notice in study.notices) != replayed
