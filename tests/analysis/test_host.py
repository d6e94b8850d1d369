"""Idle cores, idle nodes and unused memory, from sacct alone."""

from datetime import UTC, datetime

import pytest
from helpers.standin import segments
from helpers.support import CAPTURES, HOUR, T0, run, run_json, sacct_row, undocumented, write_sacct

import fallow
from fallow.model.samples.records import HostUse

BLANK = dict.fromkeys(("ReqTRES", "TotalCPU", "NNodes", "NTasks", "MaxRSS", "TRESUsageInTot"), "")


def job(number, cores, *steps, cpus=16, nodes=1, gib=64, hours=10, **changes):
    """Each step is its name, its memory, and then its nodes, tasks and largest task's memory."""
    tres = f"cpu={cpus},mem={gib}G,node={nodes}"
    row = sacct_row(number, run=round(hours * HOUR)) | BLANK | {"AllocTRES": tres, "ReqTRES": tres, "NNodes": nodes}
    rows = [row | {"TotalCPU": f"{round(cores * hours * 60)}:00.000", "TimelimitRaw": round(hours * 80)} | changes]
    for name, memory, *rest in steps or [("batch", "50G")]:
        on, tasks, largest = rest or (1, 1, memory)
        usage = {
            "TRESUsageInTot": f"cpu=00:00:01,mem={memory},vmem=900G",
            "MaxRSS": largest,
            "NTasks": tasks,
            "NNodes": on,
        }
        rows.append(rows[0] | {"JobID": f"{number}.{name}", "User": ""} | usage)
    return rows


@pytest.fixture
def study(tmp_path):
    def study(rows):
        study.log = write_sacct(tmp_path / "log", rows)
        study.found = run_json("job", 1, study.log)
        return {
            finding["rule"]: round(finding["core_hours"])
            for finding in study.found["findings"]
            if finding["rule"] != "timed_out"
        }

    return study


def test_one_core_of_sixteen(study):
    assert study(job(1, 1)) == {"idle_cores": 140} and "--cpus-per-task=2 " in study.found["sbatch"]
    shown = run("job", 1, study.log).stdout
    assert (
        "10:00:00: 6.25% of 6-16:00:00" in shown
        and "50.0 GiB: 78.12% of 64.0 GiB" in shown
        and "140 core-hours" in shown
    )
    assert not undocumented(study.found | {"job": None})


@pytest.mark.parametrize(
    ("cores", "changes"), [(8, {}), (0, {}), *((1, {"State": s}) for s in ("TIMEOUT", "FAILED", "CANCELLED"))]
)
def test_half_the_cpus_may_be_all_the_cores_and_a_killed_jobs_time_may_be_lost(cores, changes, study):
    assert study(job(1, cores, **changes) + job(2, 1)) == {} and "--cpus-per-task=16" in study.found["sbatch"]


def test_a_job_that_forgot_srun_keeps_the_cpus_and_memory_of_its_one_busy_node(study):
    assert study(job(1, 16, cpus=64, nodes=4, gib=256)) == {"idle_nodes": 480}
    assert all(line in study.found["sbatch"] for line in ("--nodes=1 ", "--cpus-per-task=16", "--mem=64G"))


@pytest.mark.parametrize(
    ("cores", "steps"),
    [(30, [("batch", "50G"), ("0", "150G", 3, 3, "50G")]), (60, [("batch", "50G"), ("extern", "1M", 4, 4, "1M")])],
    ids=["mpirun starts a step on the other nodes", "ssh's work is in the extern step"],
)
def test_work_on_every_node(cores, steps, study):
    assert study(job(1, cores, *steps, cpus=64, nodes=4, gib=256)) == {}


def test_memory_counts_as_the_cores_that_it_keeps_from_others(study, tmp_path):
    assert study(job(1, 4, ("batch", "2097152K"), cpus=4)) == {"unused_memory": 120}
    assert "assumed to have 4.0 GiB" in study.found["findings"][0]["evidence"] and "--mem=3G" in study.found["sbatch"]
    (tmp_path / "slurm.conf").write_text("NodeName=c1 CPUs=32 RealMemory=262144\nPartitionName=gpu Nodes=c1\n")
    assert run_json("job", 1, study.log, "--cluster", tmp_path / "slurm.conf")["findings"][0]["core_hours"] == 40
    assert study(job(1, 16, ("batch", "2G"))) == {"unused_memory": 0}


def test_memory_is_never_cut_below_what_a_node_may_have_needed(study):
    at_once = [(str(step), "6G") for step in range(8)]
    assert study(job(1, 16, *at_once)) == {} and study.found["job"]["step_memory_mib"] == 6144
    one_large_rank = ("0", "52G", 4, 64, "48G")
    assert study(job(1, 64, one_large_rank, cpus=64, nodes=4, gib=256)) == {}
    assert "the largest took 5908%" in run("job", 1, study.log).stdout
    assert study(job(1, 16, ("batch", "1G"), State="TIMEOUT")) == {} and "--mem=64G" in study.found["sbatch"]
    assert study(job(1, 16, ("batch", "1G"), hours=0.1)) == {} and "--mem=64G" in study.found["sbatch"]


def test_without_the_sum_of_the_tasks_each_counts_as_the_largest(study):
    def without(*names):
        rows = job(1, 16, ("batch", "1G"), ("0", "5G", 1, 4, "2G"))
        study([{name: value for name, value in row.items() if name not in names} for row in rows])
        return study.found["job"]["step_memory_mib"]

    assert [without(), without("TRESUsageInTot"), without("TRESUsageInTot", "NTasks")] == [5120, 8192, None]


def test_text_and_json_of_real_slurm_agree():
    names = ("step_memory_mib", "node_memory_bound_mib", "step_nodes")
    text, as_json = (
        {
            (row["job_id"], row["start"]): [row[name] for name in names]
            for row in run_json("jobs", CAPTURES / "slurm-24.11" / file)
        }
        for file in ("sacct-P-ALL.txt", "sacct.json")
    )
    both = [key for key in text if key in as_json and text[key][0]]
    assert both and [text[key] for key in both] == [as_json[key] for key in both]


def test_usage_the_report_the_list_and_the_mails_agree(tmp_path, monkeypatch):
    exclusive = {"AllocTRES": "cpu=16,gres/gpu=4,mem=64G,node=1", "ReqTRES": "cpu=16,gres/gpu=1,node=1", "User": "u2"}
    rows = [*job(1, 1), *job(2, 16, cpus=64, nodes=4, gib=256), *job(3, 4, ("batch", "2G"), cpus=4)]
    log = write_sacct(tmp_path / "log", [*rows, *job(4, 16, **exclusive), *job(5, 1, State="TIMEOUT")])
    names = (
        "measured_core_hours",
        "idle_core_hours",
        "idle_node_core_hours",
        "unused_memory_core_hours",
        "extra_gpu_hours",
    )
    usage = {row["name"]: [row[name] for name in names] for row in run_json("usage", log, "--by=user")}
    assert usage == {"u1": [840, 630, 480, 120, None], "u2": [160, 0, 0, 0, 30]}
    assert "idle core-h" in run("usage", log).stdout
    report = run_json("report", log, "--out", tmp_path / "report.html")
    cores = report["cores"]
    assert (cores["core_hours"], cores["known_core_hours"], cores["spare_core_hours"]) == (1160, 1000, 620)
    assert [(row["rule"], row["core_hours"]) for row in cores["findings"]] == [
        ("idle_nodes", 480),
        ("idle_cores", 140),
        ("unused_memory", 120),
    ]
    assert "Idle CPUs and memory" in (tmp_path / "report.html").read_text() and not undocumented(report)
    listed = {row["job_id"]: row["findings"] for row in run_json("jobs", log)}
    assert [listed[number] for number in "123"] == ["idle_cores", "idle_nodes", "unused_memory"]
    (tmp_path / "settings.toml").write_text('[notify]\ndomain = "example.org"\n')
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "settings.toml"))
    mails = {
        mail.user: mail for mail in fallow.notify_users(log, now=datetime.fromtimestamp(T0 + 20 * HOUR, UTC)).mails
    }
    assert mails["u1"].subject == "3 of your jobs could have saved up to 740 core-hours"
    assert "Job 2 (job): 64 CPUs" in mails["u1"].body and "Idle nodes: up to 480 core-hours" in mails["u1"].body


def test_an_export_and_a_store_keep_the_steps_figures(tmp_path):
    log = write_sacct(tmp_path / "log", job(1, 30, ("batch", "1G"), ("0", "1500M", 2, 4, "500M"), cpus=64, nodes=4))
    (tmp_path / "export.csv").write_text(run("jobs", log, "--format=csv").stdout)
    run("import", log, "--store", tmp_path / "store")
    first, *others = (
        run_json("job", 1, source)["job"] for source in (log, tmp_path / "export.csv", tmp_path / "store")
    )
    assert [first[name] for name in ("step_memory_mib", "node_memory_bound_mib", "step_nodes")] == [1500, 2274, 3]
    assert others == [first, first]


@pytest.mark.parametrize(
    ("sampled_s", "step", "advised"), [(60, "50G", "64G"), (60, "4G", "6G"), (3600, "50G", "64G"), (3600, "1G", "3G")]
)
def test_samples_never_hide_a_larger_peak_in_the_record(sampled_s, step, advised, tmp_path):
    holder, holding = segments.job(1, 0, sampled_s)
    use = [HostUse(holder.key, segments.ns(at), segments.ns(at + 60), 960, 2000) for at in range(0, sampled_s, 60)]
    spool = segments.as_bytes(
        segments.header(), holder, holding, *use, *segments.steady(0, sampled_s, {"busy_pct": 99})
    )
    (tmp_path / "spool").write_bytes(spool)
    log = write_sacct(tmp_path / "log", job(1, 16, ("batch", step), hours=1, User="ann"))
    run("import", log, tmp_path / "spool", "--store", tmp_path / "store")
    found = run_json("job", 1, tmp_path / "store")
    assert found["host_memory_peak_mib"] == 2000 and f"--mem={advised}" in found["sbatch"]


@pytest.mark.parametrize(
    "step", [{"State": "OUT_OF_MEMORY"}, {"State": "CANCELLED by 0"}, {"MaxRSS": "", "TRESUsageInTot": ""}]
)
def test_a_step_that_broke_or_was_not_measured_shows_no_needs(step, study):
    *rows, last = job(1, 16 if "MaxRSS" in step else 0.1, ("batch", "20M"), ("0", "2G"))
    assert study([*rows, last | step]) == {} and "--mem=64G" in study.found["sbatch"]


def test_memory_in_the_extern_step_shows_work_through_ssh(study):
    rows = job(1, 15, ("batch", "1G"), ("extern", "200G", 4, 4, "50G"), cpus=64, nodes=4, gib=256)
    assert "idle_nodes" not in study(rows) and "--nodes=4" in study.found["sbatch"]


def test_the_header_keeps_the_tasks_and_leaves_time_for_bursts(study):
    assert study(job(1, 10, ("0", "100G", 2, 64, "2G"), cpus=64, nodes=2, gib=128)) == {}
    assert "--ntasks=64\n#SBATCH --cpus-per-task=1\n" in study.found["sbatch"]
    assert study(job(1, 3, ("0", "50G", 1, 4, "13G"), cpus=32)) == {"idle_cores": 240}
    header = {line["option"]: (line["value"], line["was"]) for line in study.found["header"]}
    assert (header["ntasks"], header["cpus-per-task"], header["time"]) == (
        ("4", None),
        ("2", "8"),
        ("15:00:00", "13:20:00"),
    )


def test_a_job_with_whole_nodes_is_told_so_and_not_charged_for_their_memory(study):
    assert study(job(1, 2, ("batch", "8G"), cpus=64, gib=500, ReqTRES="cpu=4,mem=16G,node=1")) == {"idle_cores": 600}
    assert "It asked for 4" in study.found["findings"][0]["evidence"]


@pytest.mark.parametrize("changes", [{"JobName": "a|b"}, {"JobName": "two\nlines"}, {"NNodes": "1.0"}])
def test_steps_find_a_job_whose_row_had_to_be_mended(changes, study):
    study([*job(1, 16, ("batch", "1G"), ("0", "5G", "1.0", "4.0", "2G")), *job(2, 1), *job(3, 1)])
    clean, (first, *rest) = study.found["job"], job(1, 16, ("batch", "1G"), ("0", "5G", 1, 4, "2G"))
    study([first | changes, *rest, *job(2, 1), *job(3, 1)])
    assert clean["step_tasks"] == 4 and study.found["job"] | {"name": "job"} == clean
