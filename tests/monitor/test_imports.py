"""What sites already have: Jobstats, Slurm's own counters, and nvidia-smi logs."""

import base64
import copy
import csv
import gzip
import json
from datetime import UTC, datetime

import pytest
from helpers.support import CAPTURES, T0, public, refusal, run, run_json, sacct_row, undocumented, write_sacct

from fallow import query_store

LOG = CAPTURES / "gpu/nvidia-smi_100ms.csv.gz"
HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], power.draw [W]"
GIB = 1 << 30


def jobstats(summary):
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps(summary).encode())).decode()


def use_of(path, *names):
    return [tuple(job[name] for name in names) for job in run_json("jobs", path, "--sort", "submit")]


def test_jobstats_summaries_become_columns_of_the_job_table(tmp_path):
    first = {
        "total_time": 90.4,
        "used_memory": 2 * GIB,
        "gpu_utilization": {"0": 80, "3": 0},
        "gpu_used_memory": {"0": GIB},
    }
    second = {"total_time": 10, "gpu_utilization": {"1": 10}, "gpu_total_memory": {"1": 80 * GIB}}
    whole = jobstats({"nodes": {"a": first, "b": second}, "gpus": 4})
    comments = [whole, "JS1:Short", "JS1:None", jobstats({"nodes": {"a": {}}}), whole[:60], "a note; " + whole]
    log = write_sacct(tmp_path / "log", [sacct_row(n, gpus=4, AdminComment=text) for n, text in enumerate(comments, 1)])
    names = (
        "gpu_busy_pct",
        "measured_gpus",
        "unused_gpus",
        "gpu_memory_peak_mib",
        "gpu_memory_total_mib",
        "host_memory_peak_mib",
        "cpu_time_s",
    )
    expected = [(30, 3, 1, 1024, 81_920, 2048, 100), *[(None,) * 7] * 4, (30, 3, 1, 1024, 81_920, 2048, 100)]
    assert use_of(log, *names) == expected
    assert "could not be read for 1 job" in (shown := run("jobs", log).stderr) and "line 6" in shown
    (tmp_path / "export.csv").write_text(run("jobs", log, "--format", "csv").stdout)
    run("import", log, "--store", tmp_path / "store")
    assert use_of(tmp_path / "export.csv", *names) == use_of(tmp_path / "store", *names) == expected


def test_other_sites_jobstats_summaries(tmp_path):
    comments = public("slurm-public/jobstats/admincomment.txt").read_text().split()
    log = write_sacct(tmp_path / "log", [sacct_row(n, AdminComment=text) for n, text in enumerate(comments, 1)])
    expected = [(None, None), (None, 835), (9.5, 17_386), (0, 100), (None, None)]
    assert use_of(log, "gpu_busy_pct", "gpu_memory_peak_mib") == expected


def test_slurms_counters_are_peaks_of_the_steps_and_never_a_mean(tmp_path):
    def row(job_id, usage="", **changes):
        return sacct_row(job_id, **changes) | {"TRESUsageInTot": usage and f"cpu=00:01:00,{usage},mem=5M"}

    rows = [
        row(1, gpus=2),
        row("1.batch", "gres/gpumem=1G,gres/gpuutil=130"),
        row("1.0", "gres/gpumem=1.50G,gres/gpuutil=170"),
        row(1, submit=9000, gpus=2),
        row("1.batch", "gres/gpumem=838860800,gres/gpuutil=20"),
        row(2, submit=9001, gpus=0),
        row("2.batch", "gres/gpumem=0,gres/gpuutil=0"),
    ]
    found = use_of(write_sacct(tmp_path / "log", rows), "gpu_busy_peak_pct", "gpu_memory_sum_mib", "gpu_busy_pct")
    assert found == [(85, 1536, None), (10, 800, None), (None, None, None)]
    unmeasured = write_sacct(tmp_path / "zeros", [rows[0], row("1.batch", "gres/gpumem=0,gres/gpuutil=0")])
    assert use_of(unmeasured, "gpu_busy_peak_pct") == [(None,)] and "not to measure" in run("jobs", unmeasured).stderr


def test_sacct_json_has_both_too(tmp_path):
    reply = json.loads((CAPTURES / "slurm-24.11/sacct.json").read_text())
    job = next(job for job in reply["jobs"] if job["name"] == "typed")
    job["comment"]["administrator"] = jobstats({"nodes": {"a": {"gpu_utilization": {"0": 12.5}}}})
    counts = [{"type": "gres", "name": "gpuutil", "count": 150}, {"type": "gres", "name": "gpumem", "count": GIB}]
    job["steps"][0]["tres"]["requested"]["total"] += counts
    (tmp_path / "log").write_text(json.dumps(reply | {"jobs": [job]}))
    assert use_of(tmp_path / "log", "gpu_busy_pct", "gpu_busy_peak_pct", "gpu_memory_sum_mib") == [(12.5, 75, 1024)]


@pytest.mark.parametrize(("release", "peaks"), [("24.05.0", [None, 80]), ("24.05.1", [40, 80])])
def test_before_24_05_1_slurms_counters_cover_only_one_gpu_of_a_node(release, peaks, tmp_path):
    reply = json.loads((CAPTURES / "slurm-24.11/sacct.json").read_text())
    reply["meta"]["slurm"]["release"] = release
    two = next(job for job in reply["jobs"] if job["name"] == "typed")
    two["steps"][0]["tres"]["requested"]["total"].append({"type": "gres", "name": "gpuutil", "count": 80})
    one = copy.deepcopy(two) | {"job_id": 9000}
    for tres in one["tres"]["allocated"]:
        tres["count"] = 1 if tres["type"] == "gres" else tres["count"]
    (tmp_path / "log").write_text(json.dumps(reply | {"jobs": [two, one]}))
    assert sorted(use_of(tmp_path / "log", "gpus", "gpu_busy_peak_pct")) == [(1, peaks[1]), (2, peaks[0])]


def test_a_log_that_shows_no_sum_of_gpus_is_taken_to_be_older(tmp_path):
    usage = {"TRESUsageInTot": "gres/gpumem=1G,gres/gpuutil=95"}
    log = write_sacct(tmp_path / "log", [sacct_row(1, gpus=4, TRESUsageInTot=""), sacct_row("1.batch", **usage)])
    assert use_of(log, "gpu_busy_peak_pct") == [(None,)] and "before 24.05.1" in run("jobs", log).stderr
    assert run_json("jobs", log, "--slurm-version=24.11")[0]["gpu_busy_peak_pct"] == 23.8


def test_an_impossible_reading_of_a_batch_step_shows_nothing_of_the_version(tmp_path):
    rows = [sacct_row(1, AllocTRES="cpu=16,gres/gpu=1,node=1", TRESUsageInTot="")]
    rows += [sacct_row("1.batch", TRESUsageInTot="gres/gpuutil=700")]
    rows += [sacct_row(2, gpus=4, TRESUsageInTot=""), sacct_row("2.batch", TRESUsageInTot="gres/gpuutil=95")]
    assert use_of(write_sacct(tmp_path / "log", rows), "gpu_busy_peak_pct") == [(None,), (None,)]


def imported(path, store, *options):
    return run_json("import", path, "--store", store, "--node", "g1", *options)


def smi_lines(seconds=range(10), gpus=(0, 1)):
    return [
        f"{datetime.fromtimestamp(T0 + 5 + second, UTC):%Y/%m/%d %H:%M:%S}.25{gpu}, {gpu}, NVIDIA A100, "
        f"{90 * gpu} %, 1200 MiB, 40960 MiB, 61.50 W"
        for second in seconds
        for gpu in gpus
    ]


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def test_a_real_nvidia_smi_log(tmp_path):
    with gzip.open(LOG, "rt") as file:
        rows = list(csv.reader(file, skipinitialspace=True))[1:]
    first, again = (imported(LOG, tmp_path, "--job", "7_1") for _ in range(2))
    assert (first["samples_new"], again["samples_read"], again["samples_new"]) == (len(rows), len(rows), 0)
    (usage,) = query_store("SELECT * FROM usage", store=tmp_path).to_dicts()
    assert usage["busy_pct"] == pytest.approx(sum(int(row[3][:-2]) for row in rows) / len(rows), abs=0.5)
    assert usage["memory_peak_mib"] == max(int(row[5][:-4]) for row in rows)
    assert (usage["job_id"], usage["gpu_model"], usage["sm_active_pct"], usage["memory_bandwidth_pct"]) == (
        "7_1",
        "NVIDIA H200",
        None,
        None,
    )
    assert not undocumented(first)


SPELLINGS = {
    "nounits": lambda lines: [
        HEADER,
        *(line.replace(" %", "").replace(" MiB", "").replace(" W", "") for line in lines),
    ],
    "restarted": lambda lines: [HEADER, *lines[:6], HEADER, *lines[6:]],
    "under a prompt": lambda lines: ["$ nvidia-smi --query-gpu=timestamp,index,name --format=csv -l 1", HEADER, *lines],
    "semicolons": lambda lines: [line.replace(", ", ";").replace("61.50", "61,50") for line in (HEADER, *lines)],
    "quoted": lambda lines: ['"' + line.replace(", ", '","') + '"' for line in (HEADER, *lines)],
    "a warning inside": lambda lines: [HEADER, *lines[:4], "Unable to determine the device handle", *lines[4:]],
    "no header": lambda lines: lines,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_log_as_people_save_it(spelling, tmp_path):
    columns = ["--columns", "timestamp,index,name,utilization.gpu,memory.used,memory.total,power.draw"] * (
        spelling == "no header"
    )
    imported(write(tmp_path / "log", SPELLINGS[spelling](smi_lines())), tmp_path / "store", *columns)
    found = query_store(
        "SELECT gpu_uuid, measured_s, busy_pct, power_w, memory_peak_mib FROM summaries", store=tmp_path / "store"
    )
    assert sorted(found.rows()) == [("g1/0", 10, 0, 61.5, 1200), ("g1/1", 10, 90, 61.5, 1200)]
    assert query_store("SELECT min(time) FROM samples", store=tmp_path / "store").item().timestamp() == T0 + 5.25


def test_unknown_values_a_cut_row_and_a_pause_are_not_zeros(tmp_path):
    lines = [line.replace("61.50 W", "[N/A]") for line in smi_lines(range(5), [1])] + smi_lines(range(100, 105), [1])
    (tmp_path / "log").write_text("\n".join([HEADER, *lines, smi_lines([105], [1])[0][:-6]]))
    assert "cut short" in " ".join(imported(tmp_path / "log", tmp_path / "store")["notes"])
    assert query_store("SELECT held_s, power_w FROM summaries", store=tmp_path / "store").rows() == [(10, 61.5)]


def test_a_hole_is_held_but_not_measured(tmp_path):
    log = write(tmp_path / "log", [HEADER, *smi_lines([*range(600), *range(3000, 3600)], [1])])
    assert "holes: 40 min" in imported(log, tmp_path / "store", "--job=1")["notes"][-1]
    assert query_store("SELECT gpu_hours, measured_pct FROM usage", store=tmp_path / "store").rows() == [(1, 33.3)]


@pytest.mark.parametrize(
    "seconds",
    [[*range(600), *range(600, 3600, 10)], [n + late for n in range(0, 3600, 30) for late in (0, 7)]],
    ids=["the rate changes", "two take turns"],
)
def test_uneven_steps_are_no_holes(seconds, tmp_path):
    imported(write(tmp_path / "log", [HEADER, *smi_lines(seconds, [1])]), tmp_path / "store")
    assert query_store("SELECT sum(measured_s) FROM summaries", store=tmp_path / "store").item() == pytest.approx(
        3600, abs=25
    )


def test_importing_again_can_say_whose_the_samples_were(tmp_path):
    log = write(tmp_path / "log", [HEADER, *smi_lines()])
    assert [imported(log, tmp_path / "store", *job)["samples_new"] for job in ([], ["--job=999"], ["--job=12"])] == [
        20,
        0,
        0,
    ]
    assert query_store("SELECT job_id, gpus FROM usage", store=tmp_path / "store").rows() == [("12", 2)]
    assert query_store("SELECT job_ids_raw, count(*) FROM samples GROUP BY 1", store=tmp_path / "store").rows() == [
        ("12", 20)
    ]


def test_options_that_do_not_apply_are_named(tmp_path):
    recording = CAPTURES / "format-1/watch.fallow"
    assert "The source has g2." in refusal("import", recording, "--store", tmp_path, "--node", "g1")
    assert "--job was not used" in run_json("import", recording, "--store", tmp_path, "--job=7")["warnings"][0]


def test_overlapping_logs_count_once(tmp_path):
    logs = [write(tmp_path / str(first), [HEADER, *smi_lines(range(first, first + 100))]) for first in (0, 140, 70)]
    assert [imported(log, tmp_path / "store")["samples_new"] for log in logs] == [200, 200, 80]
    assert query_store("SELECT sum(gpu_s), sum(measured_s) FROM summaries", store=tmp_path / "store").rows() == [
        (480, 480)
    ]


def test_the_hour_that_autumn_repeats_is_kept_apart(tmp_path):
    lines = [
        f"2026/10/25 {clock}:00.000, 0, A, 5 %, 1 MiB, 2 MiB, 3 W"
        for clock in "01:40 02:00 02:20 02:40 02:00 02:20 02:40 03:00".split()
    ]
    imported(write(tmp_path / "log", [HEADER, *lines]), tmp_path / "store", "--timezone", "Europe/Oslo")
    assert query_store("SELECT sum(measured_s) FROM summaries", store=tmp_path / "store").item() == 8 * 1200


def test_a_job_that_had_the_whole_node_gets_its_samples(tmp_path):
    rows = [
        sacct_row(1, 5, run=20, gpus=4, nodes=2, NodeList="g[1-2]"),
        sacct_row(2, 30, run=20, gpus=1, NodeList="g1"),
    ]
    log = write(tmp_path / "log", [HEADER, *smi_lines(range(60))])
    result = run_json(
        "import", write_sacct(tmp_path / "jobs", rows), log, "--store", tmp_path / "store", "--node", "g1"
    )
    assert query_store(
        "SELECT job_id, user, busy_pct, round(gpu_hours * 3600), measured_pct FROM usage", store=tmp_path / "store"
    ).rows() == [("1", "u1", 45, 80, 50)]
    assert "80 samples could not be tied to a job" in result["notes"][-1]


def test_a_log_of_one_of_a_nodes_gpus_goes_to_no_job(tmp_path):
    rows = [sacct_row(1, run=60, gpus=1, NodeList="g1"), sacct_row(2, 9000, gpus=4, NodeList="g1")]
    run("import", write_sacct(tmp_path / "jobs", rows), "--store", tmp_path / "store")
    imported(write(tmp_path / "log", [HEADER, *smi_lines(gpus=[1])]), tmp_path / "store")
    assert query_store("SELECT holder FROM summaries", store=tmp_path / "store").item() == "unknown"


def test_a_log_that_cannot_be_placed_is_refused_with_the_reason(tmp_path):
    def without(column):
        return [
            ", ".join(cell for at, cell in enumerate(line.split(", ")) if at != column)
            for line in (HEADER, *smi_lines())
        ]

    store = ("--store", tmp_path / "store")
    assert "needs a timestamp" in refusal("import", write(tmp_path / "a", without(0)), *store, "--node=g1")
    assert "several GPUs" in refusal("import", write(tmp_path / "b", without(1)), *store, "--node=g1")
    assert "two readings" in refusal("import", write(tmp_path / "c", [HEADER, *smi_lines([0])]), *store, "--node=g1")
    assert "--node NAME" in refusal("import", LOG, *store)
    assert "GPU samples, not jobs" in refusal("jobs", LOG)


def test_every_field_of_a_real_driver_at_once(tmp_path):
    lines = public("gpu-public/nvidia-smi/h100-mig__590.48.01.txt").read_text().splitlines()
    tables = [lines[at : at + 2] for at, line in enumerate(lines) if line.startswith("timestamp, driver_version")]
    imported(write(tmp_path / "log", [line for table in tables for line in table]), tmp_path / "store")
    found = query_store("SELECT gpu_model, busy_pct, measured_s, power_w > 50 FROM summaries", store=tmp_path / "store")
    assert found.rows() == [("NVIDIA H100 80GB HBM3", None, 0, True)]
