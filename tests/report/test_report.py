"""The report's figures, against values worked out by hand or second by second."""

import json
import random
import re

import pytest
from helpers.support import (
    CAPTURES,
    FULL,
    HOUR,
    T0,
    public,
    refusal,
    run,
    run_json,
    sacct_row,
    seeds,
    undocumented,
    write_sacct,
)

import fallow
from fallow.demo.cluster import generate_history

ONE_NODE = ("--nodes", 1, "--gpus-per-node", 4)
AAIC = ("--nodes", 40, "--gpus-per-node", 8)


@pytest.fixture
def report(tmp_path):
    def make(rows_or_log, *options):
        log = write_sacct(tmp_path / "log", rows_or_log) if isinstance(rows_or_log, list) else rows_or_log
        return run_json("report", log, *options, "--out", tmp_path / "r.html")

    return make


def by(rows, key, value):
    return {row[key]: row[value] for row in rows}


def warned(study, text):
    return any(text in warning for warning in study["warnings"])


FOUR_HOURS = [
    sacct_row(1, run=2 * HOUR, gpus=3, TimelimitRaw=120, State="TIMEOUT"),
    sacct_row(2, submit=HOUR, wait=HOUR, run=2 * HOUR, gpus=2, TimelimitRaw=180, User="u2", Partition="long"),
    sacct_row(3, submit=2 * HOUR, run=HOUR, gpus=1, State="FAILED", User="u2", Account="a2"),
]


def test_a_small_log_by_hand(report):
    study = report(FOUR_HOURS, *ONE_NODE)
    use, waits, limits = study["use"], study["waits"], study["limits"]
    assert (use["used_hours"], use["used_pct"], use["idle_hours"], use["idle_wanted_hours"]) == (11, 68.75, 5, 1)
    assert (waits["overall"]["mean_wait_s"], waits["overall"]["mean_user_wait_s"]) == (1200, 900)
    assert by(waits["by_size"], "largest", "waiting_pct") == {1: 0, 2: 100, 3: 0}
    assert by(waits["by_partition"], "name", "mean_wait_s") == {"gpu": 0, "long": HOUR}
    assert limits["misjudged_pct"] == limits["timed_out_pct"] == pytest.approx(100 / 3)
    assert [nth for nth, share in enumerate(limits["by_tenth_of_limit_pct"]) if share] == [1, 6]
    assert by(study["by_outcome"], "outcome", "hours") == {"timed_out": 6, "completed": 4, "failed": 1}
    assert by(study["by_user"], "name", "hours") == {"u1": 6, "u2": 5}
    assert by(study["by_account"], "name", "hours") == {"a1": 10, "a2": 1}
    assert (study["comparison"]["reason"], study["comparison"]["fit"]["grade"], study["warnings"]) == (
        "too_few_jobs",
        "good",
        [],
    )


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_hours_equal_a_count_second_by_second(seed, report, tmp_path):
    rng = random.Random(seed)
    jobs = [(rng.randrange(2000), rng.randrange(200), rng.randrange(1, 300), rng.randint(1, 4)) for _ in range(40)]
    since, until, down = 400, 1700, range(900, 1200)
    (tmp_path / "events").write_text(f"NodeName|TimeStart|TimeEnd|State\nn1|{T0 + down.start}|{T0 + down.stop}|DOWN\n")
    (tmp_path / "nodes").write_text("NodeName=n[1-3] CPUs=64 Gres=gpu:4\n")
    rows = [sacct_row(number, *job) for number, job in enumerate(jobs)]
    use = report(
        rows, tmp_path / "events", "--cluster", tmp_path / "nodes", "--since", T0 + since, "--until", T0 + until
    )["use"]
    totals = dict.fromkeys(("used_hours", "down_hours", "idle_hours", "idle_wanted_hours"), 0)
    for second in range(since, until):
        used = sum(gpus for submit, wait, length, gpus in jobs if submit + wait <= second < submit + wait + length)
        wanted = sum(gpus for submit, wait, _, gpus in jobs if submit <= second < submit + wait)
        absent = min(4 * (second in down), max(0, 12 - used))
        idle = max(0, 12 - used - absent)
        for name, amount in zip(totals, (used, absent, idle, min(idle, wanted)), strict=True):
            totals[name] += amount / HOUR
    assert {name: use[name] for name in totals} == pytest.approx(totals)


def test_one_old_job_does_not_make_the_cluster_look_empty(report):
    old = sacct_row(0, submit=-5000 * HOUR, run=5001 * HOUR, TimelimitRaw="UNLIMITED")
    study = report([old, *(sacct_row(n, submit=n * HOUR, gpus=3) for n in range(1, 300))], *ONE_NODE)
    assert study["use"]["used_pct"] == pytest.approx(75)
    assert study["use"]["outside_period_hours"] == pytest.approx(5004)


def full_days(first_day, days=10):
    """A job on all 4 GPUs every hour."""
    return [sacct_row(hour, submit=hour * HOUR, gpus=4) for hour in range(first_day * 24, (first_day + days) * 24)]


def test_time_that_the_log_lacks_is_not_idle_time(report, tmp_path):
    early, late = write_sacct(tmp_path / "early", full_days(0)), write_sacct(tmp_path / "late", full_days(15))
    run("import", early, late, "--store", tmp_path / "store")
    for study in (
        report(early, late, *ONE_NODE),
        report(tmp_path / "store", *ONE_NODE),
        report(full_days(0) + full_days(60), *ONE_NODE),
    ):
        assert study["use"]["used_pct"] == pytest.approx(100) and len(study["covers"]) == 2 and warned(study, "to lack")
        assert sum(row["hours"] for row in study["by_user"]) == pytest.approx(study["use"]["used_hours"])
    assert report([sacct_row(0, submit=-2000 * HOUR), *full_days(1)], *ONE_NODE)["use"]["used_pct"] == pytest.approx(
        100
    )
    assert report(early, write_sacct(tmp_path / "next", full_days(10)), *ONE_NODE)["warnings"] == []


def test_small_daily_exports_with_one_old_waiting_job(report, tmp_path):
    old = sacct_row(9999, submit=-900 * HOUR, State="PENDING", Start="Unknown", End="Unknown", ElapsedRaw=0)
    days = [write_sacct(tmp_path / f"day{day}", [old, *full_days(day, 1)]) for day in range(12)]
    assert report(*days, *ONE_NODE)["use"]["used_pct"] == pytest.approx(100)
    study = report(*days[:5], *days[6:], *ONE_NODE)
    assert study["use"]["used_pct"] == pytest.approx(100) and warned(study, "to lack")


def test_a_burst_is_measured_until_it_has_drained(report):
    burst = [sacct_row(n, submit=n, wait=n * 59, run=60, gpus=4) for n in range(300)]
    assert report(burst, *ONE_NODE)["use"]["used_hours"] == pytest.approx(20)


def test_untyped_gpus_on_mig_nodes_are_slices(report, tmp_path):
    (tmp_path / "nodes").write_text("NodeName=g1 CPUs=8 Gres=gpu:a100:4\nNodeName=m1 CPUs=8 Gres=gpu:1g.10gb:7\n")
    rows = [sacct_row(1, gpus=2, NodeList="g1"), sacct_row(2, gpus=7, NodeList="m1")]
    study = report(rows, "--cluster", tmp_path / "nodes")
    assert (study["use"]["used_pct"], study["comparison"]["baseline"]["jobs"], study["warnings"]) == (60, 2, [])


def test_an_inferred_partition_keeps_the_jobs_that_share_its_nodes(report):
    rows = [sacct_row(1, NodeList="g1", Partition="short"), sacct_row(2, gpus=3, NodeList="g1")]
    use = report(rows, "--partition", "short")["use"]
    assert (use["capacity"], use["used_hours"], use["unselected_hours"], use["idle_hours"]) == (4, 1, 3, 0)


def test_a_running_job_without_elapsed_is_in_use_not_waiting(report):
    rows = [sacct_row(1, gpus=3, State="RUNNING", End="Unknown"), sacct_row(2, submit=9 * HOUR)]
    use = report([{name: value for name, value in row.items() if name != "ElapsedRaw"} for row in rows], *ONE_NODE)[
        "use"
    ]
    assert (use["used_hours"], use["idle_wanted_hours"]) == (31, 0)


def test_waiting_jobs_count_unless_they_can_never_fit(report, tmp_path):
    waiting = {"State": "PENDING", "Start": "Unknown", "End": "Unknown", "ElapsedRaw": 0}
    study = report([*FOUR_HOURS, sacct_row(4, gpus=5, **waiting)], *ONE_NODE)
    assert study["use"]["idle_wanted_hours"] == 1 and warned(study, "can never fit")
    study = report([*FOUR_HOURS, sacct_row(4, gpus=4, **waiting)], *ONE_NODE)
    assert (study["use"]["idle_wanted_hours"], study["waits"]["still_waiting_mean_s"]) == (5, 4 * HOUR)
    assert "leaves out 1 more job still waiting" in (tmp_path / "r.html").read_text()


def test_suspension_is_not_taken_for_overload(report):
    rows = [sacct_row(1, gpus=4, run=10 * HOUR, ElapsedRaw=HOUR), sacct_row(2, submit=60, gpus=4, run=9 * HOUR)]
    study = report(rows, *ONE_NODE)
    assert study["use"]["used_pct"] == 100 and study["warnings"] == []


def test_a_log_without_a_time_out_state(report, tmp_path):
    rows = [(1, 3590, "FAILED"), (2, 3590, "COMPLETED"), (3, 100, "FAILED"), (4, 3600, "")]
    lines = [f"{number},{T0},{T0},{length},3600,{state},1" for number, length, state in rows]
    (tmp_path / "log").write_text("\n".join(["job_id,submit_time,start_time,run_s,time_limit_s,state,gpus", *lines]))
    assert by(report(tmp_path / "log")["by_outcome"], "outcome", "jobs") == {
        "timed_out": 2,
        "completed": 1,
        "failed": 1,
    }


def test_a_guessed_node_size_is_never_called_measured(report):
    study = report([sacct_row(n, NodeList="g1") for n in range(6)], "--nodes", 2)
    assert (study["cluster_origin"], study["use"]["capacity"]) == ("inferred", 12)


def test_described_nodes_that_never_ran_a_job_are_warned_of(report, tmp_path):
    (tmp_path / "nodes").write_text("NodeName=g1,cloud[1-9] CPUs=8 Gres=gpu:4\n")
    rows = [row | {"NodeList": "g1"} for row in full_days(0)]
    assert warned(report(rows, "--cluster", tmp_path / "nodes"), "90% of the GPUs are on nodes that ran no job")


def test_less_hardware_never_takes_a_partitions_last_node(report, tmp_path):
    nodes = "".join(f"NodeName=n{nth} CPUs=8 Gres=gpu:4 Partitions=p{nth}\n" for nth in range(10))
    (tmp_path / "nodes").write_text(nodes)
    rows = [sacct_row(n, submit=2 * n * HOUR, gpus=4, Partition="p5") for n in range(5)]
    comparison = report(rows, "--cluster", tmp_path / "nodes")["comparison"]
    assert [s["name"] for s in comparison["scenarios"] if s["kind"] == "capacity"] == ["capacity +10%"]


def test_the_csv_has_the_same_columns_with_or_without_replays(tmp_path):
    logs = write_sacct(tmp_path / "log", FOUR_HOURS), CAPTURES / "slurm-24.11/sacct-default.txt"
    with_replays, without = (run("report", log, "--out", tmp_path / "r.html", "--format", "csv").stdout for log in logs)
    assert with_replays.startswith(without) and with_replays.count("\n") > 1


def test_any_baseline_can_be_worded(tmp_path):
    log = write_sacct(tmp_path / "log", FOUR_HOURS)
    study = fallow.study_cluster(log, baseline=fallow.Policy(order="smallest-first", ageing_s=HOUR))
    fallow.write_report(study, tmp_path / "r.html")
    assert "easy, smallest-first, ageing 1h" in (tmp_path / "r.html").read_text()


def test_other_users_still_compete_when_one_is_chosen(tmp_path):
    log = write_sacct(tmp_path / "log", FOUR_HOURS)
    result = run_json("simulate", log, *ONE_NODE, "--user", "u2")
    assert (result["jobs"], result["max_wait_s"]) == (2, HOUR)
    assert "users include u1, u2" in refusal("simulate", log, "--user", "nobody")
    assert "covers 2026-01-01" in refusal("simulate", log, "--since", "2026-06-01")


def test_a_partition_is_measured_against_its_own_nodes(report):
    lab = CAPTURES / "slurm-24.11"
    study = report(lab / "sacct-P.txt", "--cluster", lab / "scontrol-nodes.txt", "--partition", "cpu")
    assert (study["resource"], study["use"]["capacity"], study["jobs"], study["runs"]) == ("cpus", 64, 19, 20)


def test_jobs_that_can_never_fit_and_overload_are_warned_of(report):
    assert warned(report([*FOUR_HOURS, sacct_row(4, gpus=5, run=1)], *ONE_NODE), "1 job can never fit")
    study = report([sacct_row(n, submit=n * 600, gpus=1) for n in range(300)], *ONE_NODE)
    assert warned(study, "more GPUs in use than the cluster's 4") and warned(study, "Demand is above capacity")
    assert (study["comparison"]["reason"], study["comparison"]["best"]) == ("contradicted", None)


def test_an_idle_cluster_gets_no_ranking(report):
    assert (
        report([sacct_row(n, submit=n * HOUR) for n in range(300)], *ONE_NODE)["comparison"]["reason"] == "no_waiting"
    )
    held_back = [sacct_row(n, submit=n * HOUR, wait=HOUR) for n in range(300)]
    assert report(held_back, *ONE_NODE)["comparison"]["reason"] == "unexplained_waits"
    undated = [{"JobID": n, "Submit": T0 + n * HOUR, "ElapsedRaw": 60, "AllocTRES": "gres/gpu=1"} for n in range(300)]
    assert report(undated, *ONE_NODE)["comparison"]["reason"] == "unknown_waits"


def test_a_runaway_record_counts_only_to_its_limit(report):
    study = report(
        [*FOUR_HOURS, sacct_row(4, run=900 * HOUR, TimelimitRaw=60, State="RUNNING", End="Unknown")], *ONE_NODE
    )
    assert study["use"]["used_hours"] == 12 and warned(study, "runawayjobs")


def test_the_cluster_is_inferred_from_node_lists_and_labelled(report):
    rows = [sacct_row(n, gpus=2, NodeList=node) for n, node in enumerate(["g1", "g1", "g2"])]
    study = report([*rows, sacct_row(9, submit=HOUR, gpus=6, nodes=2, NodeList="g[2-3]")])
    assert (study["cluster_origin"], study["use"]["capacity"]) == ("inferred", 4 + 3 + 3)
    assert warned(study, "inferred") and study["comparison"]["baseline"]["basis"] == "assumed"


@pytest.mark.parametrize(
    ("dropped", "lost"),
    [
        (["Submit", "Eligible"], {"waits", "comparison"}),
        (["TimelimitRaw"], {"limits"}),
        (["User", "Account"], {"by_user"}),
        (["Start", "End"], {"waits"}),
        (["Submit", "Eligible", "Start", "End", "ElapsedRaw"], {"use", "waits", "limits", "comparison"}),
    ],
)
def test_what_can_be_computed_without_a_column_still_is(dropped, lost, report):
    study = report(
        [{name: value for name, value in row.items() if name not in dropped} for row in FOUR_HOURS], *ONE_NODE
    )
    assert {part for part in ("use", "waits", "limits", "by_user", "comparison") if study[part] is None} == lost
    assert any("sacct -a -D" in text for text in study["warnings"] + study["notes"])


@pytest.mark.parametrize(
    "capture", sorted(CAPTURES.glob("*/sacct[-.]*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_capture_gives_a_page(capture, report):
    assert report(capture)["runs"] == len(run_json("jobs", capture))


def test_anonymize_leaves_no_name(tmp_path):
    names = {"User": "secret-user", "Account": "secret-lab", "Partition": "secret-queue", "JobName": "secret-job"}
    rows = [sacct_row(1, **names), sacct_row(2, **names, Start="secret-time"), sacct_row(3, gpus=9, **names)]
    (tmp_path / "nodes").write_text("NodeName=secret1 CPUs=4 Gres=gpu:4 Partitions=secret-queue\n")
    options = [write_sacct(tmp_path / "secret-log", rows), "--cluster", tmp_path / "nodes", "--user", "secret-user"]
    plain = run_json("report", *options, "--out", tmp_path / "r.html")
    result = run("report", *options, "--anonymize", "--out", tmp_path / "r.html", "--format", "json")
    page = (tmp_path / "r.html").read_text().partition("<script>")[0]
    assert "secret" not in page + result.output and "user001" in page
    assert run_json("report", *options, "--anonymize", "--out", tmp_path / "r.html")["use"] == plain["use"]


def test_the_demo_is_seeded_sized_and_labelled(demo_study, tmp_path):
    first = demo_study[0]
    spreads = {spread["of"]: spread["jobs_below_pct"] for spread in first["efficiency"]["distributions"]}
    assert 70 < spreads["gpu_memory_peak_pct"] <= 73
    assert (spreads["sm_active_pct"], spreads["limit_used_pct"]) == pytest.approx((50, 80), abs=3)
    assert first["comparison"]["fit"]["grade"] == "good" and not undocumented(first)
    same, again, other = (generate_history(seed).jobs for seed in (1, 1, 2))
    assert same.equals(again) and not same.equals(other)
    if FULL:
        texts = (json.dumps(study) for study in (first, run_json("demo", "--out", tmp_path / "d.html")))
        texts = (re.sub(r'"engine_s": [^,]*,', "", text) for text in texts)
        # Threads add in no fixed order, which can move a sum's last bit.
        one, other = (json.loads(text, parse_float=lambda number: f"{float(number):.11g}") for text in texts)
        assert one == other
    assert (first["jobs"], first["users"], len(first["by_account"]), first["use"]["capacity"]) == (7400, 150, 12, 320)
    assert first["traits"] == ["generated"] and first["warnings"] == []
    page = demo_study[1].read_text()
    assert "This data is generated" in page and 'class="tag measured"' not in page


@pytest.mark.full
def test_aaic_q4_is_measured_and_replayed_on_other_sizes(report):
    study = report(public("logs/aaicwl-2018Q4.csv.gz"), *AAIC)
    comparison = study["comparison"]
    assert study["waits"]["overall"]["mean_wait_s"] == pytest.approx(4405, abs=1) and comparison["replays"] <= 40
    assert [s["capacity"] for s in comparison["scenarios"] if s["kind"] == "capacity"] == [352, 288]


def test_aaic_q2_gets_warnings_and_no_advice(report):
    study = report(public("logs/aaicwl-2018Q2.csv.gz"), *AAIC)
    assert warned(study, "for 423 of") and warned(study, "Demand is above capacity")
    assert (study["comparison"]["reason"], study["comparison"]["best"]) == ("contradicted", None)


QUICK_LOGS = {"KTH-SP2-1996.swf.gz": 28_489, "NASA-iPSC-1993-3.1-cln.swf.gz": 18_239, "nrel_eagle_sample.csv": 1000}
SLOW_LOGS = {
    "aaicwl-2018Q3.csv.gz": 53_181, "philly.csv.gz": 151_816, "RICC-2010-2.swf.gz": 447_794,
    "SDSC-BLUE.easy.swf.gz": 232_542, "KTH-SP2-filtered.swf.gz": 28_481,
}  # fmt: skip


@pytest.mark.parametrize(("name", "count"), (QUICK_LOGS | SLOW_LOGS if FULL else QUICK_LOGS).items())
def test_public_logs_give_a_page_unaided(name, count, report):
    study = report(public(f"logs/{name}"))
    comparison = study["comparison"]
    assert study["jobs"] == count and comparison["replays"] <= 40
    assert comparison["baseline"]["jobs"] == pytest.approx(count / 2 if comparison["since"] else count, rel=0.05)
    assert 0 < study["use"]["used_pct"] < 100


@pytest.mark.parametrize("name", ["CTC-SP2.easy.swf.gz", "philly.csv.gz"][: 2 if FULL else 1])
def test_a_simulators_log_is_never_called_measured(name, report, tmp_path):
    assert report(public(f"logs/{name}"))["traits"] == ["simulated_waits"]
    assert 'class="tag measured"' not in (tmp_path / "r.html").read_text()
