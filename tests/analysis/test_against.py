"""`fallow job A --against B`."""

import numpy as np
import pytest
from helpers.standin.segments import as_bytes, header, job, ns, ticks
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, refusal, run, run_json, sacct_row, undocumented, write_sacct
from msgspec.structs import replace

import fallow
from fallow.model.samples.records import Began, Ended

FULL = {"memory": 70_000}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """1 idles for its first half, 2 is mended, 3 is not measured, 4 is measured for a third and fails."""
    folder, late = tmp_path_factory.mktemp("against"), np.repeat([0, 90], 18_000)
    samples = [
        recording(1, 0, HOUR, [gpu(late, **FULL)]),
        recording(2, 2 * HOUR, HOUR // 2, [gpu(90, **FULL)]),
        recording(4, 6 * HOUR, HOUR // 3, [gpu(90, **FULL)]),
    ]
    same = {"AllocTRES": "cpu=8,gres/gpu=1,mem=64G,node=1", "NodeList": "g1", "TimelimitRaw": 70}
    rows = [sacct_row(n, 2 * HOUR * (n - 1), run=HOUR // 2 if n == 2 else HOUR, **same) for n in (1, 2, 3, 4)]
    rows[3]["State"] = "FAILED"
    found = fill(folder / "store", *samples)
    run("import", write_sacct(folder / "log", rows), "--store", found)
    return found


def changes(found):
    return {row["figure"]: row["change_points"] or row["change_pct"] for row in found["figures"]}


def statuses(found):
    return {row["rule"]: row["status"] for row in found["findings"]}


def test_a_mended_job_shows_what_it_gained(store):
    found = run_json("job", 2, store, "--against", 1)
    wanted = {"run_s": -50, "gpu_hours": -50, "wasted_gpu_hours": -100, "sm_active_pct": 45, "busy_pct": 50}
    assert {name: changes(found)[name] for name in wanted} == pytest.approx(wanted, abs=0.2)
    assert statuses(found) == {"idle_head": "gone"} and not found["warnings"] and not undocumented(found)
    assert statuses(run_json("job", 1, store, "--against", 2)) == {"idle_head": "new"}
    assert statuses(run_json("job", 1, store, "--against", 1)) == {"idle_head": "both"}
    assert fallow.compare_jobs(*(fallow.study_job(n, store) for n in (2, 1))).figures.to_dicts() == found["figures"]


@pytest.mark.parametrize("poorly_seen", [3, 4])
def test_what_was_not_measured_is_no_gain(store, poorly_seen):
    found = run_json("job", poorly_seen, store, "--against", 1)
    assert statuses(found) == {"idle_head": "unknown"}
    assert changes(found)["wasted_gpu_hours"] is changes(found)["energy_kwh"] is None
    assert any("Job 4: It ended as FAILED" in text for text in found["warnings"]) == (poorly_seen == 4)


def test_a_recording_is_compared_with_a_job_and_its_name_stays_text(store, tmp_path):
    samples = ticks([n / 10 for n in range(1, 201)], [[{"sm_active_pct": 80, "busy_pct": 100}]] * 200)
    records = (
        replace(header(), source="watch"),
        Began(("train",), ns(0)),
        *job(1, 0),
        samples,
        Ended(ns(20), 1, 1, None),
    )
    (path := tmp_path / "<b>run").write_bytes(as_bytes(*records))
    result = run("job", path, store, "--against", 1, "--out", tmp_path / "page.html")
    assert "+35 points" in result.stdout and "In B: Idle" in result.stdout and "ended as FAILED" in result.stderr
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;run" in page and "<b>run" not in page
    assert "no job 9" in refusal("job", path, store, "--against", 9)
    refusal("job", 1, store, "--against", path, "--out", path)
    assert path.read_bytes() == as_bytes(*records)
