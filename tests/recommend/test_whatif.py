"""`fallow whatif`: each change against a figure worked out here, and its files and refusals."""

import base64
import csv
import gzip
import json
import math
import re

import numpy as np
import polars as pl
import pytest
from helpers.sites import LIMITS, PLAIN, association_listing, options, qos_listing
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, jobstats, refusal, run, run_json, sacct_row, undocumented, write_sacct

import fallow
from fallow.analysis.findings.facts import run_facts
from fallow.analysis.findings.rules import findings_of
from fallow.analysis.job.run_use import run_use
from fallow.analysis.job.sbatch_advice import corrected_header
from fallow.api.inputs import read_history
from fallow.api.measurements import measured_runs
from fallow.config import Thresholds
from fallow.ingest.inputs import Inputs
from fallow.model.units import parse_duration, parse_mib

UNI, DAY = CAPTURES / "uni", 24 * HOUR
TODAY = (UNI / "jobs.txt.gz", "--cluster", UNI / "slurm.conf")
ONE_NODE = "ClusterName=lab\nNodeName=n1 CPUs=8 RealMemory=64000 Gres=gpu:4\nPartitionName=gpu Nodes=n1 Default=YES\n"


@pytest.fixture(scope="module")
def uni(tmp_path_factory):
    """The scenarios by name, and the folder."""
    folder = tmp_path_factory.mktemp("uni")
    edits = [
        f'name = "{name}"\nnew_config = "{UNI / name}.conf"'
        for name in ("slurm", "more-h100", "debug-partition", "two-day-limit")
    ]
    others = [
        'name = "more"\nadd_gpus = {h100 = 16}',
        'name = "idle"\ncancel-idle = "2h"',
        'name = "none"',
        'name = "gone"\nadd_gpus = "h100=-16"',
    ]
    (folder / "all.toml").write_text("".join(f"[[scenario]]\n{table}\n" for table in edits + others))
    found = run_json("whatif", *TODAY, "--scenarios", folder / "all.toml", "--out", folder / "out")
    assert undocumented(found) == set()
    return {"today": found["baseline"]} | {own["name"]: own for own in found["scenarios"]}, folder / "out"


def uni_rows():
    """The jobs that results count: all but the three that came before the first one ended."""
    rows = list(
        csv.DictReader(gzip.decompress((UNI / "jobs.txt.gz").read_bytes()).decode().splitlines(), delimiter="|")
    )
    opening = min(int(row["End"]) for row in rows)
    for row in (row for row in rows if int(row["Eligible"]) >= opening):
        gpus = int(dict(item.split("=") for item in row["AllocTRES"].split(","))["gres/gpu"])
        yield row | {"gpus": gpus, "run_s": int(row["End"]) - int(row["Start"])}


def waits(scenario):
    return {name: value for name, value in scenario.items() if name.endswith("wait_s") or name in ("jobs", "used_pct")}


def test_more_nodes_cut_the_wait_however_they_are_named(uni):
    found, out = uni
    assert 65 < found["today"]["mean_wait_s"] / 60 < 80 and 12 < found["more-h100"]["mean_wait_s"] / 60 < 19
    assert waits(found["more"]) == waits(found["more-h100"]) and found["more"]["capacity"] == 80
    low, high = found["more"]["mean_wait_change_range_pct"]
    assert low < found["more"]["mean_wait_change_pct"] < high and found["more"]["headroom"]["load_pct"] > 10
    for name in ("more", "more-h100"):
        lines, undo = ((out / found[name]["folder"] / file).read_text() for file in ("slurm-changes.conf", "undo.txt"))
        assert "\nNodeName=h[05-08] CPUs=64 RealMemory=512000 Gres=gpu:h100:4\n" in lines
        assert "PartitionName=h100, set Nodes=h[01-08]" in lines and "PartitionName=h100, set Nodes=h[01-04]" in undo


def test_simulate_asks_about_nodes_that_the_record_never_shows_and_uses_them():
    found = run_json("simulate", UNI / "jobs.txt.gz", "--cluster", UNI / "more-h100.conf", "--policy", "slurm")
    assert found["mean_wait_s"] / 60 < 20 and "never shows 16 of the 80 GPUs" in " ".join(found["warnings"])


def test_short_jobs_use_a_new_partition(uni):
    found = uni[0]["debug-partition"]
    fitting = sum(
        row["Partition"] == "gpu" and parse_duration(row["Timelimit"]) <= 4 * HOUR and row["gpus"] <= 4
        for row in uni_rows()
    )
    assert (
        100 < found["job_changes"]["moved_jobs"] <= fitting and found["ignored"] == [] and found["basis"] == "assumed"
    )
    assert found["variants"][0]["job_changes"]["moved_jobs"] < found["job_changes"]["moved_jobs"]


def test_no_run_outlasts_a_new_limit_and_each_restart_is_lost(uni):
    found, long = uni[0]["two-day-limit"], [row for row in uni_rows() if row["run_s"] > 2 * DAY]
    assert uni[0]["today"]["job_changes"]["longest_run_s"] > found["job_changes"]["longest_run_s"] == 2 * DAY
    assert found["job_changes"]["split_jobs"] == len(long) and found["jobs"] == uni[0]["today"]["jobs"]
    for result, cost_s in zip((found, *found["variants"]), (600, 1800, 300), strict=True):
        lost_s = sum(math.ceil((row["run_s"] - 2 * DAY) / (2 * DAY - cost_s)) * cost_s * row["gpus"] for row in long)
        assert result["lost_gpu_hours"] == pytest.approx(lost_s / HOUR) and result["freed_gpu_hours"] == 0


def test_jobs_that_never_worked_free_the_rest_of_their_run(uni):
    def never_worked(row):
        nodes = json.loads(gzip.decompress(base64.b64decode(row["AdminComment"][4:])))["nodes"].values()
        return not any(pct for node in nodes for pct in node["gpu_utilization"].values())

    ended = [row for row in uni_rows() if row["run_s"] > 2 * HOUR and never_worked(row)]
    found = uni[0]["idle"]
    assert found["freed_gpu_hours"] == pytest.approx(sum((row["run_s"] / HOUR - 2) * row["gpus"] for row in ended))
    assert found["job_changes"]["ended_jobs"] == len(ended) > 0 and "only a summary" in found["warnings"][0]
    settings = (uni[1] / found["folder"] / "fallow-settings.toml").read_text()
    assert settings.endswith('\nwarn_idle_after = "60m"\ncancel_after_warning = "60m"\n')


@pytest.mark.parametrize("name", ["slurm", "none"])
def test_no_change_equals_today_and_says_so(name, uni):
    found = uni[0][name]
    assert waits(found) == waits(uni[0]["today"]) and found["mean_wait_change_range_pct"] == [0, 0]
    assert (found["freed_gpu_hours"], found["lost_gpu_hours"], found["headroom"]["load_pct"]) == (0, 0, 0)
    assert "changes nothing" in found["warnings"][0]
    assert sorted(file.name for file in (uni[1] / found["folder"]).iterdir()) == ["NOTE.md", "scenario.json"]


def test_jobs_that_cannot_run_are_named_and_nothing_is_written(uni):
    found, own = uni[0]["gone"], [row["JobID"] for row in uni_rows() if row["Partition"] == "h100"]
    assert found["unfit_jobs"] == len(own) and found["unfit_job_ids"] == own[:1000]
    assert found["mean_wait_change_pct"] is None and found["headroom"] is None
    assert not (uni[1] / found["folder"] / "slurm-changes.conf").exists()


def ask(tmp_path, rows, *arguments, conf=ONE_NODE, listings=(), source=None):
    log = source or write_sacct(tmp_path / "log", rows)
    found = run_json("whatif", log, *options(tmp_path, conf, *listings), *arguments, "--out", tmp_path / "out")
    return found["scenarios"][0]


def text_of(tmp_path, scenario, name):
    return (tmp_path / "out" / scenario["folder"] / name).read_text()


def test_a_split_jobs_waits_add_up(tmp_path):
    """The second job, which has aged, takes the node when the first one's first piece ends."""
    rows = [sacct_row(1, 0, 0, 3 * HOUR, 4), sacct_row(2, HOUR, 2 * HOUR, HOUR, 4, TimelimitRaw=60)]
    found = ask(
        tmp_path, rows, "--max-time", "2h", "--restart-cost", "30m", conf=ONE_NODE + "PriorityWeightAge=10000\n"
    )
    assert (found["jobs"], found["lost_gpu_hours"]) == (2, 2) and found["mean_wait_s"] == pytest.approx(HOUR, abs=90)
    assert "PartitionName=gpu, set MaxTime=02:00:00" in text_of(tmp_path, found, "slurm-changes.conf")
    assert "PartitionName=gpu, set MaxTime=UNLIMITED" in text_of(tmp_path, found, "undo.txt")


def test_idle_jobs_end_by_their_samples_and_those_that_would_wake_lose_their_work(tmp_path):
    def working(*spans):
        second = np.arange(9000) / 10
        return gpu(60 * sum((begin <= second) & (second < end) for begin, end in spans))

    jobs = {
        "busy": [working((0, 900))],
        "never": [working(), working()],
        "done early": [working((0, 200))],
        "starts late": [working((400, 900))],
        "pauses": [working((0, 100), (500, 900))],
        "one GPU works": [working(), working((0, 900))],
        "pauses briefly": [working((0, 300), (550, 900))],
    }
    rows = [sacct_row(nth, nth * 1000, 0, 900, len(gpus)) for nth, gpus in enumerate(jobs.values(), 1)]
    run("import", write_sacct(tmp_path / "log", rows), "--store", tmp_path / "store")
    fill(tmp_path / "store", *(recording(nth, nth * 1000, 900, gpus) for nth, gpus in enumerate(jobs.values(), 1)))
    found = ask(tmp_path, rows, "--cancel-idle", "5m", source=tmp_path / "store")
    assert (found["job_changes"]["ended_jobs"], found["job_changes"]["woken_jobs"], found["jobs"]) == (4, 2, 7)
    assert found["freed_gpu_hours"] * HOUR == pytest.approx(2 * 600 + 400, abs=2)
    assert found["lost_gpu_hours"] * HOUR == pytest.approx(300 + 400, abs=2)


def series(uses, *, every_s=3 * HOUR):
    """Runs of one script that asks for 4 GPUs and 10 h. Each use is its length and the GPUs that worked."""
    return [
        sacct_row(nth, nth * every_s, 0, run_s, 4, AdminComment=jobstats([90] * used + [0] * (4 - used), 100))
        for nth, (run_s, used) in enumerate(uses, 1)
    ]


def test_requests_follow_earlier_runs_and_a_job_that_outgrows_them_runs_again(tmp_path):
    found = ask(tmp_path, series([(HOUR, 1)] * 4 + [(2 * HOUR, 1), (HOUR, 3)]), "--right-size", 100)
    assert (found["job_changes"]["resized_jobs"], found["job_changes"]["undersized_jobs"]) == (4, 2)
    # One is stopped at the advised 90 minutes, and the other fails half-way. Both have one GPU by then.
    assert (found["freed_gpu_hours"], found["lost_gpu_hours"], found["jobs"]) == (2 * 3, 1.5 + 0.5, 6)


def test_no_request_rests_on_a_run_that_had_not_ended(tmp_path):
    found = ask(tmp_path, series([(HOUR, 1)] * 6, every_s=60), "--right-size", 100, conf=PLAIN)
    assert found["job_changes"]["resized_jobs"] == 0 and "changes nothing" in found["warnings"][0]


def test_the_advice_for_all_runs_is_that_of_fallow_job():
    history = read_history(Inputs.of(UNI / "jobs.txt.gz"))
    jobs = history.jobs.head(1500).with_columns(
        cpu_time_s=pl.col("run_s") * (pl.int_range(pl.len()) % 7), host_memory_peak_mib=pl.int_range(pl.len()) * 97
    )
    facts, seen = run_facts(jobs, measured_runs(history, jobs, None), None, Thresholds()), set()
    for own, advised in zip(facts.to_dicts(), run_use(facts).to_dicts(), strict=True):
        header = corrected_header(own, {finding.rule for finding in findings_of(own)})
        changed = [found for found in header if found.was]
        # A replay only lowers requests.
        lower = {found.option: found.value for found in changed if not re.search("guess|take longer", found.reason)}
        expected = {
            "advised_limit_s": "time" in lower and parse_duration(lower["time"]),
            "advised_node_mib": "mem" in lower and parse_mib(lower["mem"]),
            "advised_node_cpus": "cpus-per-task" in lower and int(lower["cpus-per-task"]),
            "advised_gpus": "gpus-per-node" in lower and int((lower["gpus-per-node"] or "0").rpartition(":")[2]),
        }
        assert {name: advised[name] for name in expected} == {
            name: None if value is False else value for name, value in expected.items()
        }
        seen |= lower.keys()
    assert seen == {"time", "mem", "cpus-per-task", "gpus-per-node"}


def test_a_tier_loses_what_its_jobs_had_done(tmp_path):
    rows = [sacct_row(1, 0, 0, 5 * HOUR, 4, Account="low"), sacct_row(2, 2 * HOUR, 3 * HOUR, HOUR, 1)]
    listings = qos_listing().replace("PreemptMode", "Preempt"), association_listing()
    found = ask(tmp_path, rows, "--preemptible", "low", listings=listings)
    assert found["preempted_runs"] == 1 and found["lost_gpu_hours"] == pytest.approx(8, abs=0.1)
    assert found["job_changes"]["preemptible_hours"] == 20 and found["kind"] == "policy"
    assert "PreemptType=preempt/qos" in text_of(tmp_path, found, "slurm-changes.conf")
    assert "name=normal set Preempt-=preemptible" in text_of(tmp_path, found, "undo.txt")


def test_a_backlog_fills_what_is_free(tmp_path):
    rows = [sacct_row(1, 0, 0, 21 * HOUR, 1, TimelimitRaw=1440), sacct_row(2, 21 * HOUR, 0, HOUR, 1)]
    found = ask(tmp_path, rows, "--backlog-pct", 50)
    assert found["job_changes"]["gained_hours"] == pytest.approx(2 * 20, abs=4) and found["lost_gpu_hours"] == 0
    assert found["jobs"] == 2 and found["used_pct"] == pytest.approx(75, abs=1)
    assert [own["job_changes"]["gained_hours"] for own in found["variants"]] == pytest.approx([20, 60], abs=6)


def test_load_a_cap_and_a_short_partition_each_move_the_waits(tmp_path):
    rows = [sacct_row(nth, nth * HOUR, 0, HOUR - 120, 4, TimelimitRaw=60) for nth in range(1, 10)]
    assert ask(tmp_path, rows, "--load-pct", 100)["mean_wait_s"] == pytest.approx(4 * (HOUR / 2 - 120), rel=0.05)
    together = [sacct_row(nth, 0, 0, HOUR, 2) for nth in (1, 2)]
    assert ask(tmp_path, together, "--user-cap", 2)["mean_wait_s"] == pytest.approx(HOUR / 2, rel=0.05)
    assert ask(tmp_path, [*together, sacct_row(3, gpus=3)], "--user-cap", 2)["unfit_job_ids"] == ["3"]
    long = [sacct_row(nth, 0, 0, 5 * HOUR, 4) for nth in range(1, 7)]
    found = ask(
        tmp_path, [*long, sacct_row(7, HOUR, 4 * HOUR, 600, TimelimitRaw=30)], "--short-partition", "1h", conf=PLAIN
    )
    assert found["job_changes"]["moved_jobs"] == 1 and found["mean_wait_s"] == pytest.approx(5 * HOUR / 7, rel=0.05)
    assert "\nPartitionName=gpu-short Nodes=n6 MaxTime=01:00:00\n" in text_of(tmp_path, found, "slurm-changes.conf")


EDITS = {
    "SchedulerParameters=bf_window=60,defer\n": ["SchedulerParameters: defer"],
    "SlurmdTimeout=600\nPriorityWeightAge=5\n": ["SlurmdTimeout=600"],
    "PartitionName=gpu Nodes=n1 Default=YES MaxNodes=1 PriorityTier=3\n": ["PartitionName=gpu: MaxNodes=1"],
    "Name|MaxJobsPU|MaxSubmitPU\nnormal|1|5\n": ["QOS normal: MaxSubmitPU=5"],
    "Name|Priority\nnormal|\ngold|9\n": ["the new QOS gold, which no job has"],
    ONE_NODE.replace("CPUs=8", "CPUs=8 TmpDisk=9"): ["NodeName=n1: TmpDisk=9"],
}


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_modelled_or_named(edit, tmp_path):
    (tmp_path / "new").write_text(edit)
    rows, listings = [sacct_row(nth, 0, 0, HOUR) for nth in (1, 2)], (qos_listing(), association_listing())
    rows = [row | {"QOS": "normal"} for row in rows]
    found = ask(tmp_path, rows, "--new-config", tmp_path / "new", conf=ONE_NODE + LIMITS, listings=listings)
    assert found["ignored"] == EDITS[edit] and (found["mean_wait_s"] > 1000) == ("MaxJobsPU" in edit)
    assert "changes nothing" not in " ".join(found["warnings"])
    if "MaxJobsPU" in edit:
        assert "name=normal set MaxJobsPU=1" in text_of(tmp_path, found, "sacctmgr.sh")
        assert "name=normal set MaxJobsPU=-1" in text_of(tmp_path, found, "undo.txt")


def test_a_filter_hides_no_job_that_could_not_run_and_no_partition_that_would_change(tmp_path):
    rows = [sacct_row(1), sacct_row(2, gpus=3, Account="other"), sacct_row("3+0", gpus=2), sacct_row("3+1", gpus=1)]
    assert sorted(ask(tmp_path, rows, "--account", "a1", "--user-cap", 2)["unfit_job_ids"]) == ["2", "3+0", "3+1"]
    conf = PLAIN + "NodeName=c1 CPUs=8\nPartitionName=all Nodes=n[1-6],c1\n"
    found = ask(tmp_path, rows, "--partition", "gpu", "--add-gpus", 4, conf=conf)
    assert "partitions that were left out" in text_of(tmp_path, found, "NOTE.md")
    assert not (tmp_path / "out" / found["folder"] / "slurm-changes.conf").exists()


def test_new_rules_keep_the_sites_own(tmp_path):
    conf = PLAIN.replace("Default=YES", "AllowQos=normal RootOnly=YES") + "PreemptMode=GANG\n"
    listings = qos_listing().replace("PreemptMode", "Preempt"), association_listing()
    found = ask(
        tmp_path, [sacct_row(1)], "--preemptible", "a1", "--short-partition", "1h", conf=conf, listings=listings
    )
    lines = text_of(tmp_path, found, "slurm-changes.conf")
    assert "PreemptMode=REQUEUE,GANG\n" in lines and "MaxTime=01:00:00 AllowQos=normal RootOnly=YES\n" in lines
    assert lines.count("set AllowQos=normal,preemptible") == 2 and "QOS-=" not in text_of(tmp_path, found, "undo.txt")


def test_a_whole_file_against_a_collection_is_installed_whole(tmp_path):
    (tmp_path / "new.conf").write_text(
        "ClusterName=test\nSlurmctldHost=x\nNodeName=a[1-9],g[1-2],c1 CPUs=64 Gres=gpu:4\n"
    )
    with (tmp_path / "new.conf").open("a") as conf:
        conf.write("PartitionName=a100 Nodes=ALL\n")
    source, edit = CAPTURES / "busy-site/busy-site.zip", ("--new-config", tmp_path / "new.conf")
    (found,) = run_json("whatif", source, *edit, "--out", tmp_path / "out")["scenarios"]
    assert "PartitionName=a100: removing tresbillingweights" in found["ignored"]
    assert text_of(tmp_path, found, "undo.txt").splitlines()[1:] == ["# Put back slurm.conf.before"]


def test_merged_partitions_keep_their_jobs(tmp_path):
    nodes = "ClusterName=lab\nNodeName=n[1-2] CPUs=8 Gres=gpu:4\n"
    (tmp_path / "new").write_text(f"{nodes}PartitionName=all Nodes=n[1-2]\n")
    rows, conf = (
        [sacct_row(1, gpus=4), sacct_row(2, 0, HOUR, gpus=4)],
        f"{nodes}PartitionName=gpu Nodes=n1\nPartitionName=b Nodes=n2\n",
    )
    found = ask(tmp_path, rows, "--new-config", tmp_path / "new", conf=conf)
    assert found["unfit_jobs"] == 0 and found["mean_wait_s"] < 60


def test_a_new_run_replaces_the_folders_but_keeps_an_undo(tmp_path):
    old = ask(tmp_path, [sacct_row(1)], "--max-time", "2h")
    new = ask(tmp_path, [sacct_row(1)], "--add-gpus", "4")
    assert [file.name for file in (tmp_path / "out" / old["folder"]).iterdir()] == ["undo-1.txt"]
    assert "NodeName=n2 " in text_of(tmp_path, new, "slurm-changes.conf")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "no change was named"),
        (("--cancel-idle", "1h"), "fallow monitor"),
        (("--add-gpus", "b200=8"), "Its types are a100"),
        (("--add-gpus", "a100=many"), "TYPE=N"),
        (("--add-gpus", "a100=-9"), "the cluster has 4"),
        (("--max-time", "soon"), "not a duration"),
        (("--max-time", "1h", "--restart-cost", "2h"), "half of --max-time"),
        (("--restart-cost", "2m"), "no effect without --max-time"),
        (("--load-pct", "-100"), "-90 to 400"),
        (("--right-size", "0"), "1 to 100"),
        (("--right-size", "50", "--right-size-only", "disk"), "time, gpus, cpus and memory"),
        (("--preemptible", "nobody"), "no jobs of the account nobody"),
        (("--short-partition", "1h"), "under 4 nodes"),
        (("--new-config", "log"), "is not slurm.conf"),
        (("--new-config", "qos"), "the listing before the edit"),
        (("--new-config", "slurm.conf", "--new-config", "ghost"), "one would replace the other"),
        (("--new-config", "ghost"), "has n2, which no NodeName describes"),
        (("--new-config", "days"), "Slurm would refuse MaxTime=2days"),
        (("--scenarios", "typo"), "scenario 1: there is no change 'max_tmie'"),
        (("--scenarios", "qos"), "[[scenario]]"),
    ],
)
def test_bad_questions_are_refused(arguments, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qos").write_text(qos_listing())
    (tmp_path / "ghost").write_text(ONE_NODE.replace("Nodes=n1", "Nodes=n[1-2]"))
    (tmp_path / "days").write_text("PartitionName=gpu MaxTime=2days\n")
    (tmp_path / "typo").write_text('[[scenario]]\nmax_tmie = "2d"\n')
    log, conf = write_sacct(tmp_path / "log", [sacct_row(1)]), ONE_NODE.replace("gpu:4", "gpu:a100:4")
    assert said in refusal("whatif", log, *options(tmp_path, conf), *arguments)
    assert not (tmp_path / "fallow-whatif").exists()


def test_a_name_stays_text_and_inside_the_folder(tmp_path):
    log, name = write_sacct(tmp_path / "log", [sacct_row(1)]), "../../`x`\n# y"
    result = fallow.try_changes(log, proposals=[fallow.Proposal(name=name, load_pct=5)])
    fallow.write_whatif(result, tmp_path / "out")
    assert "\n# y" not in (tmp_path / "out/1-x-y/NOTE.md").read_text()
