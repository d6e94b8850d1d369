"""Each rule, the corrected header, and `fallow job`."""

from datetime import UTC, datetime
from functools import cache

import numpy as np
import pytest
from helpers.standin.gpus import recording as h100_rows
from helpers.standin.segments import as_bytes, as_recording, header, job, recorded, ticks
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, T0, jobstats, refusal, run, run_json, sacct_row, undocumented, write_sacct

from fallow import study_job, summarise_recording


@pytest.fixture(scope="module", params=[("steady",), ("start", "steady", "exit")], ids=["steady", "whole"])
def recorded_job(request, tmp_path_factory):
    """A workload of the H100 recording, with its own times and stale ticks, as a monitor's job."""

    @cache
    def studied(workload):
        rows = [row for row in h100_rows() if row["workload"] == workload and row["phase"] in request.param]
        times = [float(row["unix_s"]) - float(rows[0]["unix_s"]) + 0.1 for row in rows]
        found = as_recording(header(), *job(7, 0), ticks(times, [[recorded(row)] for row in rows]))
        return run_json("job", 7, fill(tmp_path_factory.mktemp("store"), found))

    return studied


def rules(study):
    return {finding["rule"]: finding["gpu_hours"] for finding in study["findings"]}


def test_exchange_is_periodic_with_transfers_in_its_stalls(recorded_job):
    study = recorded_job("exchange")
    (period,) = study["periods"]
    assert period["period_s"] == pytest.approx(1.31, rel=0.03) and period["stall_s"] == pytest.approx(0.41, rel=0.05)
    assert period["transfer"] == "pcie" and rules(study).keys() == {"communication_stall"}
    assert not undocumented(study | {"job": None})


def test_the_starved_resnet_is_starved(recorded_job):
    study = recorded_job("resnet50_starved")
    assert [period["period_s"] for period in study["periods"]] == [pytest.approx(0.67, rel=0.03)]
    assert "starved" in rules(study) and not {"communication_stall", "would_share", "would_fit_mig"} & set(rules(study))


@pytest.mark.parametrize(
    ("workload", "rule"),
    [
        ("one_block", "few_sms"),
        ("idle_holder", "idle_memory"),
        ("mlp_small", "would_share"),
        ("gpt2_decode", "would_share"),
    ],
)
def test_wasteful_workloads_get_their_finding(workload, rule, recorded_job):
    assert rule in rules(recorded_job(workload)) and recorded_job(workload)["periods"] == []


@pytest.mark.parametrize("workload", ["gpt2_train", "stencil", "resnet50_large", "nbody_small"])
def test_hard_working_ones_get_a_verdict_and_waste_nothing(workload, recorded_job):
    found = recorded_job(workload)
    assert [finding["rule"] for finding in found["findings"]] == ["no_tensor_cores"] * (workload == "nbody_small")
    assert found["enough_data"] and found["verdict"]


def tres(gpus, cpus=8, gib=64, nodes=1):
    return f"cpu={cpus},gres/gpu={gpus},mem={gib}G,node={nodes}"


def study(tmp_path, *gpus, also=(), **record):
    """An hour's job, within a fitting limit."""
    store = fill(tmp_path / "store", *([recording(1, 0, HOUR, gpus)] if gpus else []), *also)
    row = sacct_row(1, **{"AllocTRES": tres(len(gpus) or 1), "TimelimitRaw": 90, "NodeList": "g1"} | record)
    run("import", write_sacct(tmp_path / "log", [row]), "--store", store)
    return run_json("job", 1, store)


def during(first_min, last_min, level=90):
    return np.where((np.arange(36_000) >= first_min * 600) & (np.arange(36_000) < last_min * 600), level, 0.0)


def bursts():
    random = np.random.default_rng(0)
    levels = np.repeat(np.arange(600) % 2 == 0, (random.exponential(np.tile([40, 120], 300)) + 1).astype(int))[:36_000]
    levels[-1] = True
    return 90.0 * levels


def longest_pause_h(levels):
    return (np.diff(np.flatnonzero(levels)).max() - 1) / 36_000


FULL = {"memory": 70_000}


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([gpu(0, memory=0)] * 2, {"never_used": 2}),
        ([gpu(0, memory=9000)], {"idle_memory": 1}),
        ([gpu(90, **FULL), gpu(0, memory=0), gpu(during(9, 9.01), memory=0)], {"unused_gpus": 2}),
        ([gpu(during(15, 54), **FULL)] * 2, {"idle_head": 0.5, "idle_tail": 0.2}),
        ([gpu(during(2, 58), **FULL)], {}),
        ([gpu(during(45, 60) + during(0, 0.02, 3), **FULL)], {"idle_head": 0.75}),
        ([gpu(90 - during(20, 40), **FULL)], {"idle_middle": 1 / 3}),
        ([gpu(2, 100, **FULL)], {"few_sms": 0.98}),
        ([gpu(2 + during(45, 60), 100, **FULL)], {"few_sms": 0.75 * 0.98}),
        ([gpu(bursts(), **FULL)], {"starved": 1 - bursts().mean() / 90 - longest_pause_h(bursts())}),
        ([gpu(2, 20)], {"would_share": 0.8}),
        ([gpu(20, 100, 15_000)], {"would_fit_mig": 5 / 7}),
        ([gpu(20, 100, 40_000)], {}),
        ([gpu(20, 100, 15_000, memory_bandwidth_pct=90)], {}),
    ],
)
def test_each_rule_has_its_hours(gpus, expected, tmp_path):
    assert rules(study(tmp_path, *gpus)) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("is_starved", [True, False])
def test_a_starved_job_is_not_told_to_ask_for_less(is_starved, tmp_path):
    levels = bursts() if is_starved else np.full(36_000, bursts().mean())
    assert rules(study(tmp_path, gpu(levels / 2, levels))).keys() == {"starved" if is_starved else "would_share"}


@pytest.mark.parametrize(
    ("sm", "mib", "expected"),
    [(25, 15_000, True), (25, 21_000, False), (80, 15_000, False), (during(45, 60), 15_000, False)],
)
def test_a_light_job_would_fit_a_smaller_card_that_the_cluster_has(sm, mib, expected, tmp_path):
    other = recording(2, 0, 5, [gpu(0)], "g2", card={"model": "L4", "memory_total_mib": 23_034})
    found = {f["rule"]: f for f in study(tmp_path, gpu(sm, memory=mib), also=[other])["findings"]}
    assert ("smaller_card" in found) == expected and (not expected or "L4" in found["smaller_card"]["evidence"])


def test_what_was_not_measured_is_not_judged(tmp_path):
    missing = gpu(np.where(during(0, 30), 0, np.nan), memory=0)
    found = study(tmp_path / "half", missing)
    assert (found["findings"], found["enough_data"], found["measured_pct"]) == ([], False, 50)
    assert "Not enough data" in run("job", 1, tmp_path / "half/store").stdout
    assert study(tmp_path / "one of two nodes", gpu(0, memory=0), AllocTRES=tres(2, nodes=2))["findings"] == []
    for name, found, first, last in (("glimpse", gpu(0), 0, 30), ("early", gpu(0, memory=0), 0, 3000)):
        seen = study(tmp_path / name, also=[recording(1, first, last, [found])])
        assert (seen["findings"], seen["enough_data"]) == ([], False)
    late = recording(1, 300, 3300, [gpu(during(15, 60)[3000:], **FULL)])
    assert study(tmp_path / "late", also=[late])["findings"] == []
    brief = run_json("job", 1, fill(tmp_path / "brief", recording(1, 0, 3, [gpu(0, memory=0)])))
    assert (brief["findings"], brief["periods"], brief["enough_data"]) == ([], [], False)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"TimelimitRaw": 2880}, {"long_limit": 0}),
        ({"TimelimitRaw": 2880, "State": "FAILED"}, {}),
        ({"TimelimitRaw": 60, "State": "TIMEOUT", "AllocTRES": tres(2)}, {"timed_out": 2}),
        ({"AllocTRES": tres(1, cpus=64)}, {"strands_gpus": 3}),
        ({"AllocTRES": tres(1, gib=430)}, {"strands_gpus": 2}),
        ({"AllocTRES": tres(1, cpus=40)}, {}),
        ({"AllocTRES": tres(4, cpus=64)}, {}),
        ({"AllocTRES": tres(0, cpus=128, nodes=2), "NodeList": "g[1-2]"}, {"strands_gpus": 8}),
        ({"AllocTRES": tres(0, cpus=64), "NodeList": "c1"}, {}),
        ({"AllocTRES": tres(4, cpus=64), "ReqTRES": tres(1)}, {"extra_gpus": 3}),
        ({"AllocTRES": tres(4, nodes=2), "ReqTRES": tres(2), "NodeList": "g[1-2]"}, {}),
    ],
)
def test_the_record_alone_shows_limits_and_stranded_gpus(record, expected, tmp_path):
    (cluster := tmp_path / "slurm.conf").write_text(
        "NodeName=g[1-2] CPUs=64 RealMemory=524288 Gres=gpu:4\nNodeName=c1 CPUs=64\nPartitionName=gpu Nodes=ALL\n"
    )
    # Without a job that has GPUs, a log does not show that it counts them.
    rows = [sacct_row(1, **{"TimelimitRaw": 90, "NodeList": "g1"} | record), sacct_row(2, HOUR, NodeList="g1")]
    log = write_sacct(tmp_path / "log", rows)
    assert rules(run_json("job", 1, log, "--cluster", cluster)) == expected


def test_gpus_that_others_held_are_not_stranded(tmp_path):
    rows = [sacct_row(1, TimelimitRaw=90, NodeList="g1", AllocTRES=tres(1, cpus=60))]
    rows += [sacct_row(2, 1800, NodeList="g[1-2]", AllocTRES=tres(6, nodes=2)), sacct_row(3, NodeList="g2")]
    cluster = ("--nodes", 2, "--gpus-per-node", 4, "--cpus-per-node", 64)
    assert rules(run_json("job", 1, write_sacct(tmp_path / "log", rows), *cluster)) == {"strands_gpus": 1.5}


def test_two_readings_are_not_enough(tmp_path):
    lines = [f"2026/01/01 00:00:{second:02}.000, 0, 0 %, 0 MiB" for second in (0, 30)]
    (log := tmp_path / "log").write_text(
        "\n".join(["timestamp, index, utilization.gpu [%], memory.used [MiB]", *lines, ""])
    )
    assert not run_json("job", log)["enough_data"]


@pytest.mark.parametrize(
    ("busy", "mib", "run_s", "expected"),
    [
        ([0, 0], 0, HOUR, {"never_used": 2}),
        ([0, 0], 0, 300, {}),
        ([0], 9000, HOUR, {"idle_memory": 1}),
        ([0.4], 60_000, HOUR, {"idle_memory": 0.996}),
        ([95, 0.1], 60_000, HOUR, {"unused_gpus": 1}),
        ([10], 4096, HOUR, {"would_share": 0.9}),
        ([99], 500, HOUR, {}),
    ],
)
def test_a_jobstats_summary_supports_some_rules(busy, mib, run_s, expected, tmp_path):
    row = sacct_row(1, run=run_s, gpus=len(busy), TimelimitRaw=61, AdminComment=jobstats(busy, mib))
    found = run_json("job", 1, write_sacct(tmp_path / "log", [row]))
    assert rules(found) == pytest.approx(expected) and (found["measured_by"], found["sm_active_pct"]) == (
        "jobstats",
        None,
    )


def test_slurms_zeros_count_only_where_it_measures(tmp_path):
    rows = []
    for number, partition, busy in ((1, "new", 0), (2, "new", 80), (3, "old", 0), (4, "new", 0)):
        row = sacct_row(number, TimelimitRaw=90, Partition=partition, TRESUsageInTot="")
        row |= {"State": "RUNNING", "End": "Unknown"} if number == 4 else {}
        rows += [row, row | {"JobID": f"{number}.0", "TRESUsageInTot": f"gres/gpumem={busy}M,gres/gpuutil={busy}"}]
    table = run_json("jobs", write_sacct(tmp_path / "log", rows))
    assert [(row["measured_by"], row["findings"], row["wasted_gpu_hours"]) for row in table] == [
        ("slurm", "never_used", None),
        ("slurm", None, None),
        *[(None, None, None)] * 2,
    ]


def options(found):
    return {directive["option"]: directive["value"] for directive in found["header"]}


def test_the_header_asks_for_what_the_job_used_with_room(tmp_path):
    comment = jobstats([90, 0, 0, 90], 60_000, cpu_s=3 * HOUR, host_mib=10_000)
    record = {"AllocTRES": tres(4, 32, 200), "TimelimitRaw": 2880, "AdminComment": comment}
    found = study(tmp_path / "done", **record)
    asked = {"partition": "gpu", "account": "a1", "nodes": "1"}
    assert options(found) == asked | {"gpus-per-node": "2", "cpus-per-task": "6", "mem": "15G", "time": "01:30:00"}
    assert run("job", 1, tmp_path / "done/store").stdout.endswith("# was 2-00:00:00; it ran for 60 min\n")
    failed = study(tmp_path / "failed", **record, State="FAILED")
    assert options(failed) == asked | {"gpus-per-node": "4", "cpus-per-task": "32", "mem": "200G", "time": "2-00:00:00"}
    assert options(study(tmp_path / "late", State="TIMEOUT", TimelimitRaw=60))["time"] == "02:00:00"


def test_the_header_keeps_what_did_the_work(tmp_path):
    def header(name, *gpus, **more):
        return options(study(tmp_path / name, *gpus, **more))

    two = {"AllocTRES": tres(4, nodes=2), "NodeList": "g[1-2]", "also": [recording(1, 0, HOUR, [gpu(0)] * 2, "g2")]}
    assert header("node", gpu(90), gpu(90), **two).items() >= {"nodes": "1", "gpus-per-node": "2"}.items()
    assert header("mig", AllocTRES="cpu=1,gres/gpu:1g.10gb=1,gres/gpu=1,node=1")["gpus-per-node"] == "1g.10gb:1"
    assert header("hung", gpu(during(0, 10)), State="TIMEOUT", TimelimitRaw=60)["time"] == "01:00:00"
    store = fill(tmp_path / "store", recording(1, 0, 600, [gpu(90)]))
    unrecorded = study_job(1, store, now=datetime.fromtimestamp(T0 + 700, UTC))
    assert unrecorded.is_running and "--time" not in unrecorded.sbatch


def test_a_gpu_that_is_stored_later_is_searched_too(tmp_path):
    stalls = gpu(np.where(np.arange(3000) % 20 < 6, 0, 90))
    for nth in range(2):
        fill(tmp_path, recording(1, 0, 300, [stalls], first_gpu=nth))
    assert run_json("job", 1, tmp_path)["periods"][0]["stall_gpu_hours"] == pytest.approx(0.05, rel=0.02)


def test_names_stay_out_of_the_header_and_cannot_drive_the_terminal(tmp_path):
    found = study(tmp_path, gpu(0), JobName="\x1b[2J$(id)", Account="a b;reboot")
    assert "reboot" not in found["sbatch"] and "\x1b" not in run("job", 1, tmp_path / "store").stdout


def test_an_unknown_id_is_told_what_the_store_covers(tmp_path):
    study(tmp_path, gpu(50))
    message = refusal("job", 99, "--store", tmp_path / "store")
    assert "no job 99" in message and "jobs from 2026-01-01 00:00 to 2026-01-01 01:00" in message
    assert "neither a job id" in refusal("job", "train")
    assert f"fallow job ID {tmp_path}/log" in refusal("job", tmp_path / "log")


def test_arrays_and_requeued_jobs_are_told_apart(tmp_path):
    rows = [sacct_row("5_1", JobIDRaw=6), sacct_row("5_2", JobIDRaw=5)]
    rows += [sacct_row(8, JobIDRaw=8, run=60, State="REQUEUED"), sacct_row(8, 2 * HOUR, JobIDRaw=8, run=90)]
    store = fill(tmp_path / "store", recording(8, 0, 60, [gpu(10)]), recording(8, 2 * HOUR, 90, [gpu(70)]))
    run("import", write_sacct(tmp_path / "log", rows), "--store", store)
    assert "Name one: 5_2, 5_1" in refusal("job", 5, store) and run_json("job", 6, store)["job_id"] == "5_1"
    assert [run_json("job", 8, store, *option)["sm_active_pct"] for option in ([], ["--run", 1])] == [70, 10]
    assert "has run 2 times" in refusal("job", 8, store, "--run", 3)


def test_a_running_job_is_shown_past_its_record_and_keeps_its_limit(tmp_path):
    found = study(tmp_path, gpu(60, **FULL), State="RUNNING", End="Unknown", ElapsedRaw=60, TimelimitRaw=2880)
    assert (found["is_running"], found["run_s"], found["gpu_hours"], found["end"]) == (True, HOUR, 1, None)
    assert options(found)["time"] == "2-00:00:00" and found["findings"] == []


def test_a_job_that_has_not_run_says_so(tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1, State="PENDING", Start="Unknown", End="Unknown", ElapsedRaw=0)])
    assert "It has not run." in run("job", 1, log, "--out", tmp_path / "job.html").stdout


def test_files_of_samples_stand_in_for_an_id(tmp_path):
    path = CAPTURES / "format-1/watch.fallow"
    assert study_job(path).gpus.equals(summarise_recording(path).gpus) and study_job(path).gpus.height
    log = run_json("job", CAPTURES / "gpu/nvidia-smi_100ms.csv.gz", "--out", tmp_path / "job.html")
    assert log["measured_by"] == "nvidia-smi" and log["sm_active_pct"] is None and log["busy_pct"] > 0
    (tmp_path / "spool").write_bytes(as_bytes(header()))
    assert "monitor's spool" in refusal("job", tmp_path / "spool")


def test_jobs_come_most_wasted_first_with_their_efficiency(tmp_path):
    store = fill(tmp_path / "store", recording(1, 0, 360, [gpu(45, 50)]), recording(2, 0, 360, [gpu(1, 100)] * 2, "g2"))
    rows = [sacct_row(number, run=360, gpus=gpus, TimelimitRaw=10) for number, gpus in ((1, 1), (2, 2), (3, 1))]
    run("import", write_sacct(tmp_path / "log", rows), "--store", store)
    table = run_json("jobs", store)
    assert [(row["job_id"], row["wasted_gpu_hours"], row["sm_active_pct"], row["findings"]) for row in table] == [
        ("2", 0.2, 1, "few_sms"),
        ("1", 0.05, 45, None),
        ("3", None, None, None),
    ]
    assert run_json("jobs", store, "--sort", "wasted") == table != run_json("jobs", store, "--sort", "job_id")
    assert run_json("job", 2, store)["job"] == table[0] and "wasted GPU-h" in run("jobs", store).stdout
