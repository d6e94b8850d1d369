"""The cluster's study, against sums made sample by sample."""

from collections import defaultdict

import numpy as np
import pytest
from helpers.standin.stores import H100, fill, gpu, recording
from helpers.support import HOUR, T0, jobstats, run, run_json, sacct_row, seeds, undocumented, write_sacct

LENGTH_S = 1800


def report(source, *options):
    return run_json("report", source, "--nodes", 3, "--gpus-per-node", 4, "--out", source.parent / "r.html", *options)


def drawn_cluster(seed, folder):
    """Jobs follow each other on each of two monitored nodes and one that is not. Returns each job's row and samples."""
    random, jobs, recordings = np.random.default_rng(seed), [], []
    for node in ("g1", "g2", "g3"):
        start = 0
        while start < LENGTH_S - 400:
            run_s, count, number = int(random.integers(60, 400)), int(random.choice([1, 2, 4])), len(jobs) + 1
            gpus = []
            for _ in range(count * (node != "g3")):
                busy = random.uniform(5, 100, run_s * 10).round() * (random.random(run_s * 10) < random.random())
                sm = busy * np.repeat(random.choice([0.01, 0.03, 0.3, 0.9], run_s), 900)[: run_s * 10]
                sm[: int(random.choice([0, 100]))] = np.nan
                gpus.append(gpu(sm, busy, random.integers(500, random.integers(600, 80_000), run_s * 10)))
            recordings += [recording(number, start, run_s, gpus, node, user=f"u{number % 3}")] if gpus else []
            owner = {"User": f"u{number % 3}", "Account": f"a{number % 2}", "TimelimitRaw": int(random.integers(7, 30))}
            jobs.append((sacct_row(number, start, run=run_s, gpus=count, NodeList=node, **owner), gpus))
            start += run_s + int(random.integers(0, 30))
    store = fill(folder / "store", *recordings)
    run("import", write_sacct(folder / "log", [row for row, _ in jobs]), "--store", store)
    return store, jobs


def held_hours(row):
    return row["ElapsedRaw"] * int(row["AllocTRES"].split("gpu=")[1][0]) / HOUR


def plain_parts(row, gpus):
    parts = defaultdict(float, unmeasured=held_hours(row))
    minutes = defaultdict(list)
    for nth, series in enumerate(gpus):
        for tick, (sm, busy) in enumerate(zip(series["sm_active_pct"], series["busy_pct"], strict=True)):
            minutes[nth, (10 * row["Start"] + tick) // 600] += [(sm, busy)] if sm == sm else []
    for known in minutes.values():
        sm_h, busy_h = (sum(float(pair[nth]) for pair in known) / 100 / 36_000 for nth in (0, 1))
        parts["unmeasured"] -= len(known) / 36_000
        parts["idle"] += len(known) / 36_000 - busy_h
        parts["few_sms" if sm_h < 0.1 * busy_h else "working"] += busy_h
    return parts


@pytest.mark.parametrize("seed", seeds(2, 15))
def test_summaries_equal_sums_over_the_samples(seed, tmp_path):
    store, jobs = drawn_cluster(seed, tmp_path)
    study = report(store)
    found = study["efficiency"]
    parts = {row["part"]: row["gpu_hours"] for row in found["parts"]}
    assert sum(parts.values()) == pytest.approx(study["use"]["capacity_hours"], rel=1e-9)
    for part in ("unmeasured", "idle", "few_sms", "working"):
        assert parts[part] == pytest.approx(sum(plain_parts(*job)[part] for job in jobs), abs=1e-4)
        for group in found["by_account"]:
            expected = sum(plain_parts(*job)[part] for job in jobs if job[0]["Account"] == group["name"])
            assert group[f"{part}_gpu_hours"] == pytest.approx(expected, abs=1e-4)
    for groups in ("by_user", "by_size", "by_gpu_type"):
        assert sum(group["idle_gpu_hours"] for group in found[groups]) == pytest.approx(parts["idle"])
    assert found["measured_pct"] == pytest.approx(
        100 - 100 * parts["unmeasured"] / sum(held_hours(row) for row, _ in jobs)
    )
    assert (found["idle"]["power_w"], found["idle"]["energy_kwh"]) == pytest.approx(
        (70, 0.07 * parts["idle"]), rel=1e-3
    )

    def peak_pct(gpus):
        return (
            100
            * max(g["memory_used_mib"][~np.isnan(g["sm_active_pct"])].max() for g in gpus)
            / H100["memory_total_mib"]
        )

    values = {
        "gpu_memory_peak_pct": [(peak_pct(gpus), row) for row, gpus in jobs if gpus],
        "sm_active_pct": [(np.nanmean([g["sm_active_pct"] for g in gpus]), row) for row, gpus in jobs if gpus],
        "limit_used_pct": [(100 * row["ElapsedRaw"] / (60 * row["TimelimitRaw"]), row) for row, _ in jobs],
    }
    assert [(d["of"], d["below_pct"], d["study_jobs_pct"]) for d in found["distributions"]] == [
        ("gpu_memory_peak_pct", 20, 70),
        ("sm_active_pct", 5, 50),
        ("limit_used_pct", 50, 80),
    ]
    for spread in found["distributions"]:
        figures, hours = zip(*((value, held_hours(row)) for value, row in values[spread["of"]]), strict=True)
        for name, weights in (("by_jobs_pct", np.ones(len(hours))), ("by_hours_pct", np.array(hours))):
            assert spread[name] == pytest.approx(
                100 * np.histogram(figures, 20, (0, 100), weights=weights)[0] / weights.sum()
            )
    assert not undocumented(study)


def test_parts_add_up_under_filters_and_follow_the_period(tmp_path):
    store, _ = drawn_cluster(0, tmp_path)
    study = report(store, "--user", "u1", "--since", T0 + 200, "--until", T0 + 1000)
    parts = {row["part"]: row["gpu_hours"] for row in study["efficiency"]["parts"]}
    assert sum(parts.values()) == pytest.approx(12 * 800 / HOUR, rel=1e-9) and parts["others"] > 0
    assert [group["name"] for group in study["efficiency"]["by_user"]] == ["u1"]
    hidden = report(store, "--anonymize")["efficiency"]
    assert {job["job_id"] for job in hidden["worst_jobs"]} == {None} and "u1" not in str(hidden)


def test_a_period_that_cuts_a_job_has_only_its_own_minutes(tmp_path):
    store = fill(tmp_path / "store", recording(1, 0, 1200, [gpu(np.repeat([0, 90], 6000), memory=70_000)]))
    run("import", write_sacct(tmp_path / "log", [sacct_row(1, run=1200, TimelimitRaw=30)]), "--store", store)
    for option, part, rules in (("--since", "working", []), ("--until", "idle", ["idle_head"])):
        found = report(store, option, T0 + 600)["efficiency"]
        assert {row["part"]: row["gpu_hours"] for row in found["parts"][1:]} == pytest.approx({part: 1 / 6})
        assert {row["rule"]: row["gpu_hours"] for row in found["findings"]} == pytest.approx(
            dict.fromkeys(rules, 1 / 6)
        )


def test_coarse_summaries_show_what_they_support(tmp_path, monkeypatch):
    rows = [
        sacct_row(1, gpus=2, AdminComment=jobstats([50, 0], 4096, cpu_s=HOUR // 4)),
        sacct_row(2, gpus=2, AdminComment=""),
    ]
    log = write_sacct(tmp_path / "log", rows)
    found = report(log)["efficiency"]
    parts = {row["part"]: row["gpu_hours"] for row in found["parts"]}
    assert parts == pytest.approx({"unallocated": 8, "idle": 1.5, "busy": 0.5, "unmeasured": 2})
    assert found["sources"] == [{"source": "jobstats", "jobs": 1, "gpu_hours": 2, "hours_pct": 50}]
    assert [d["of"] for d in found["distributions"]] == ["gpu_memory_peak_pct", "limit_used_pct", "gpu_busy_pct"]
    assert (found["host"]["cpu_efficiency_pct"], found["host"]["cpu_known_pct"], found["idle"]["energy_kwh"]) == (
        25,
        50,
        None,
    )
    (settings := tmp_path / "config.toml").write_text(
        '[costs]\nper_gpu_hour = 4\nper_kwh = 2\nidle_power_w = 100\ncurrency = "NOK"'
    )
    monkeypatch.setenv("FALLOW_CONFIG", str(settings))
    idle = report(log)["efficiency"]["idle"]
    assert (idle["gpu_hours_cost"], idle["energy_cost"], idle["power_is_assumed"]) == pytest.approx((6, 0.3, True))


def test_findings_are_ranked_by_hours_and_not_by_count(tmp_path):
    rows = [sacct_row(n, run=700, TimelimitRaw=20, AdminComment=jobstats([0], 0)) for n in range(1, 6)]
    rows.append(sacct_row(9, run=9 * HOUR, gpus=2, AdminComment=jobstats([90, 0], 60_000)))
    found = report(write_sacct(tmp_path / "log", rows))["efficiency"]
    assert [(row["rule"], row["jobs"]) for row in found["findings"]] == [("unused_gpus", 1), ("never_used", 5)]
    assert found["worst_jobs"][0]["job_id"] == "9"


def test_a_log_alone_says_what_measuring_would_add(tmp_path):
    found = report(write_sacct(tmp_path / "log", [sacct_row(1)]))["efficiency"]
    assert (found["measured_pct"], found["idle"], found["sources"]) == (0, None, [])
    assert "None of the hours that jobs held was measured" in (tmp_path / "r.html").read_text()


def test_samples_without_a_job_and_damaged_summaries_are_warned_of(tmp_path):
    store = fill(tmp_path / "store", recording(77, 100, 60, [gpu(50)]))
    run("import", write_sacct(tmp_path / "log", [sacct_row(1)]), "--store", store)
    assert any("1 measured run had no match" in warning for warning in report(store)["warnings"])
    next(store.glob("nodes/*/summaries/*")).write_bytes(b"PAR1 cut short")
    assert any("is damaged and was skipped" in warning for warning in report(store)["warnings"])
