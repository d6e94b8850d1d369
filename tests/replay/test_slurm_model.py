"""The Slurm model as a user meets it: small cases worked out by hand, and calibration on logs with a known truth."""

import random

import polars as pl
import pytest
from helpers.busy_log import CLUSTER, OPTIONS, model_starts, scheduled, submissions
from helpers.hand_cases import MINUTE, MULTIFACTOR, NODE, job
from helpers.support import FULL, HOUR, T0, public, refusal, run_json, sacct_row, seeds, write_sacct

import fallow

DAY = 24 * HOUR


def first_of_two(starts, second, third, conf, *listings, **common):
    """Which of two jobs goes first once the node is free."""
    found = starts(
        [
            job(1, 0, 60, 4, **common),
            job(2, 1, 10, **{"gpus": 4} | common | second),
            job(3, 2, 10, **{"gpus": 4} | common | third),
        ],
        NODE + conf,
        *listings,
    )
    return min((2, 3), key=found.get)


def test_a_reservation_takes_the_whole_node(starts):
    assert starts([job(1, 0, 10, 3), job(2, 1, 10, 2), job(3, 2, 120, 1), job(4, 3, 5, 1)]) == {
        1: 0,
        2: 10,
        3: 10,
        4: 3,
    }


def test_backfill_sees_only_its_window_and_depth(starts):
    rows = [job(1, 0, 100, 3), job(2, 1, 10, 4), job(3, 2, 200, 1), job(4, 3, 5, 1)]
    assert starts(rows) == {1: 0, 2: 100, 3: 110, 4: 3}
    assert starts(rows, NODE + "SchedulerParameters=bf_window=60\n")[3] == 2
    assert starts(rows, NODE + "SchedulerParameters=bf_max_job_test=2\n")[4] == 110
    assert starts(rows, NODE + "SchedulerParameters=bf_interval=600\n")[4] == 10
    assert starts(rows, NODE + "SchedulerType=sched/builtin\n")[4] == 110


@pytest.mark.parametrize(
    ("second", "third", "conf", "listing"),
    [
        ({"gpus": 3}, {}, "PriorityWeightTRES=GRES/gpu=100", None),
        (
            {"AllocTRES": "cpu=2,gres/gpu=4,node=1"},
            {"AllocTRES": "cpu=9,gres/gpu=4,node=1"},
            "PriorityWeightJobSize=100",
            None,
        ),
        ({"AllocTRES": "cpu=9,gres/gpu=4,node=1"}, {}, "PriorityWeightJobSize=100\nPriorityFavorSmall=YES", None),
        ({"limit": 600}, {}, "PriorityWeightJobSize=1000\nPriorityFlags=SMALL_RELATIVE_TO_TIME", None),
        ({}, {"QOS": "High"}, "PriorityWeightQOS=100", "Name|Priority\nnormal|1\nhigh|5\n"),
        ({}, {"User": "u2"}, "PriorityWeightFairshare=100", None),
        ({}, {"User": "u2"}, "PriorityWeightAssoc=100", "Account|User|Share|Priority\na1|u2|1|9\n"),
        (
            {},
            {"Partition": "b"},
            "PriorityWeightPartition=100\nPartitionName=gpu Nodes=n1\nPartitionName=b Nodes=n1 PriorityJobFactor=2",
            None,
        ),
    ],
)
def test_each_factor_can_put_a_later_job_first(second, third, conf, listing, starts):
    listings = [listing] if listing else []
    assert first_of_two(starts, second, third, MULTIFACTOR + conf, *listings, QOS="normal") == 3
    assert first_of_two(starts, second, third, f"PriorityType=priority/basic\n{conf}", *listings, QOS="normal") == 2


def test_age_outweighs_a_factor_until_it_saturates(starts):
    rows = [job(1, 0, 600, 4, QOS="normal"), job(2, 1, 10, 4, QOS="normal"), job(3, 300, 10, 4, QOS="high")]
    conf, qos = f"{NODE}{MULTIFACTOR}PriorityWeightAge=1000\nPriorityWeightQOS=100\n", "Name|Priority\nhigh|1\n"
    assert starts(rows, conf + "PriorityMaxAge=1-0\n", qos)[2] == 600
    assert starts(rows, conf + "PriorityMaxAge=4:00:00\n", qos)[3] == 600


def test_fair_share_follows_the_tree_the_billing_and_the_decay(starts):
    """u1 of a1 and u2 of a2 have both run, u1 earlier and for longer. Then u3 of a1 and u2 compete."""
    u2, u3 = {"User": "u2", "Account": "a2"}, {"User": "u3"}

    def winner(conf="", *listings, billing=1):
        rows = [job(1, 0, 200, 4), job(2, 200, 100, 4, **u2), job(3, 210, 10, 4, **u3), job(4, 211, 10, 4, **u2)]
        rows[1]["AllocTRES"] += f",billing={billing}"
        found = starts(rows, f"{NODE}{MULTIFACTOR}PriorityWeightFairshare=1000\n{conf}\n", *listings)
        return min((3, 4), key=found.get)

    assert winner() == 4
    assert winner(billing=3) == winner("PriorityDecayHalfLife=30") == 3
    assert winner("", "Account|User|ParentName|Share\na1||root|5\na2||root|1\n") == 3
    assert winner("", "Account|User|ParentName|Share\na1||root|parent\na2||root|parent\n") == 3


def test_a_higher_tier_goes_first_and_closes_only_its_own_nodes(starts):
    conf = (
        "NodeName=n[1-2] CPUs=32 Gres=gpu:4\nPartitionName=gpu Nodes=n[1-2]\n"
        "PartitionName=top Nodes=n1 PriorityTier=2\n"
    )
    rows = [
        job(1, 0, 60, 4, Partition="top"),
        job(2, 1, 30, 4),
        job(3, 2, 90, 4),
        job(4, 3, 10, 4, Partition="top"),
        job(5, 4, 10, 4),
    ]
    assert starts(rows, conf) == {1: 0, 2: 1, 3: 31, 4: 60, 5: 70}


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("Name|MaxJobsPU\nnormal|1\n", {2: 60, 3: 2}),
        ("Name|MaxTRESPU\nnormal|cpu=9,gres/gpu=1\n", {2: 60, 3: 2}),
        ("Name|MaxTRESPA\nnormal|gres/gpu=2\n", {2: 1, 3: 60}),
        ("Name|GrpJobs\nnormal|1\nother|0\n", {2: 60, 3: 120}),
        ("Name|MaxTRESPU\nnormal|gres/gpu:h100=1\n", {2: 1, 3: 2}),
        ("Account|User|ParentName|GrpTRES\ntop||root|gres/gpu=2\na1||top|\n", {2: 1, 3: 60}),
        ("Account|User|MaxJobs\na1||1\n", {2: 60, 3: 2}),
    ],
)
def test_limits_hold_jobs_back_without_blocking_others(listing, expected, starts):
    rows = [job(1, 0, 60, 1, QOS="normal"), job(2, 1, 60, 1, QOS="normal"), job(3, 2, 60, 1, QOS="normal", User="u2")]
    assert starts(rows, NODE + "AccountingStorageEnforce=limits\n", listing) == {1: 0} | expected
    assert starts(rows, NODE + "ClusterName=lab\n", listing) == {1: 0, 2: 1, 3: 2}


def test_a_partitions_qos_goes_before_the_jobs_unless_that_overrides_it(starts):
    rows, conf = [job(n, n, 60, 1, QOS="own") for n in range(3)], NODE + "PartitionName=gpu Nodes=n1 QOS=part\n"
    assert starts(rows, conf, "Name|MaxJobsPU|Flags\npart|2|\nown|1|\n") == {0: 0, 1: 1, 2: 60}
    assert starts(rows, conf, "Name|MaxJobsPU|Flags\npart|2|\nown|1|OverPartQOS\n") == {0: 0, 1: 60, 2: 120}


def test_a_job_waits_from_its_eligible_time_but_keeps_its_place(starts):
    late = {"Eligible": T0 + 30 * MINUTE, "Start": T0 + HOUR, "End": T0 + HOUR + 600}
    assert starts([job(1, 0, 60, 4), job(2, 1, 10, 4, **late), job(3, 2, 10, 4)]) == {1: 0, 2: 60, 3: 70}
    assert starts.result["mean_wait_s"] == pytest.approx((30 + 68) * MINUTE / 3)


def test_a_job_cancelled_while_waiting_holds_its_reservation_until_then(starts):
    cancelled = {"State": "CANCELLED", "Start": "None", "End": T0 + 20 * MINUTE, "ElapsedRaw": 0}
    rows = [job(1, 0, 60, 3), job(2, 1, 10, 4, **cancelled), job(3, 2, 120, 1)]
    assert starts(rows) == {1: 0, 3: 20}
    rows[1]["Eligible"] = "Unknown"
    assert starts(rows) == {1: 0, 3: 2}


def test_a_node_that_is_down_takes_no_new_job(starts, tmp_path):
    (tmp_path / "events").write_text(f"NodeName|TimeStart|TimeEnd|State\nn1|{T0 + 300}|{T0 + 1800}|DRAIN\n")
    assert starts([job(1, 0, 60, 1), job(2, 10, 10, 1)], options=[tmp_path / "events"]) == {1: 0, 2: 30}


def test_jobs_that_run_as_the_period_opens_keep_their_starts(starts):
    running = sacct_row(1, 0, 50 * MINUTE, 60 * MINUTE, 4)
    assert starts([running, job(2, 70, 10, 4)], options=["--since", T0 + HOUR]) == {2: 110}
    assert starts([running, job(2, 70, 10, 4)]) == {1: 0, 2: 70}


def test_what_is_not_modelled_is_listed_with_its_share_of_the_hours(starts):
    conf = NODE + "PreemptType=preempt/qos\nSchedulerParameters=bf_continue,defer,bf_window=60\nOverTimeLimit=0\n"
    held = f"Name|TRES|TimeStart|TimeEnd\nmaintenance|cpu=16|{T0}|{T0 + HOUR}\n"
    starts([job(1, 0, 30, 4, State="PREEMPTED"), job(2, 30, 90, 4)], conf, held)
    model = starts.result["model"]
    assert model["unmodelled"] == [
        "SchedulerParameters=defer",
        "PreemptType=preempt/qos, which needs the listing of QOS",
        "reservations of single cores, or of unknown nodes",
    ]
    assert (model["reserved_pct"], model["preempted_pct"]) == (25, 25)


def test_the_model_takes_no_textbook_parts(tmp_path):
    log = write_sacct(tmp_path / "log", [job(1, 0, 10, 1)])
    assert "--slurm-config" in refusal("simulate", log, "--policy", "slurm", "--order", "smallest-first")
    assert "--policy slurm" in refusal("simulate", log, "--slurm-version", "24.11")


def calibrated(log, *options):
    return run_json("simulate", log, *CLUSTER, "--policy", "slurm", *options)


def test_nothing_is_inferred_for_a_cluster_that_the_model_already_explains(tmp_path):
    result = calibrated(scheduled(submissions(1), tmp_path / "log"))
    assert result["mean_wait_s"] == pytest.approx(result["recorded_mean_wait_s"], rel=0.01)
    assert (result["model"]["inferred"], result["fit"]["grade"]) == (None, "good")


def test_days_of_down_time_are_found(tmp_path):
    days = (2, 3, 10, 11)
    events = [f"node{node}|{T0 + day * DAY}|{T0 + (day + 1) * DAY}|DOWN" for day in days for node in (4, 5, 6)]
    (tmp_path / "events").write_text("\n".join(["NodeName|TimeStart|TimeEnd|State", *events]))
    log = scheduled(submissions(1, 2000, load=0.5), tmp_path / "log", tmp_path / "events")
    plain, result = calibrated(log, "--no-calibrate"), calibrated(log)
    capacity = [row["capacity"] for row in result["model"]["inferred"]["daily_capacity"]]
    assert [capacity[day] for day in days] == [12] * 4 and "Inferred from the record" in " ".join(result["notes"])
    assert (plain["fit"]["grade"], result["fit"]["grade"]) == ("poor", "good")
    assert calibrated(log, tmp_path / "events")["model"]["inferred"] is None


def test_a_shutdown_is_found_though_the_log_is_silent_in_it(tmp_path):
    first, last = T0 + 4 * DAY, T0 + 7 * DAY
    events = [f"node{node}|{first - 6 * HOUR}|{last}|DOWN" for node in range(1, 7)]
    (tmp_path / "events").write_text("\n".join(["NodeName|TimeStart|TimeEnd|State", *events]))
    rows = [row for row in submissions(1, 2000, load=0.5) if not first <= row["Submit"] < last]
    result = calibrated(scheduled(rows, tmp_path / "log", tmp_path / "events"))
    assert "seems to lack" in " ".join(result["warnings"])
    assert result["model"]["inferred"]["daily_capacity"][5]["capacity"] <= 8


def test_a_users_cap_is_found_from_the_earlier_half_alone(tmp_path):
    rows = submissions(1, load=0.3)
    sweeps = [sacct_row(9000 + n, n // 30 * DAY + n % 30, run=2 * HOUR, User="sweeper") for n in range(540)]
    rows = sorted(rows + sweeps, key=lambda row: row["Submit"])
    (tmp_path / "assoc").write_text("Account|User|GrpTRES\na1|sweeper|gres/gpu=5\n")
    result = calibrated(scheduled(rows, tmp_path / "log", files=[tmp_path / "assoc"]))
    assert result["model"]["inferred"]["user_caps"] == [{"name": "sweeper", "cap": 5}]
    assert result["fit"]["grade"] == "good" and result["fit"]["since"]
    half = len(rows) // 2
    capped_late = model_starts(rows[: half + 100], tmp_path / "log") | {
        row["JobID"]: row["Start"] for row in rows[half + 100 :]
    }
    inferred = calibrated(scheduled(rows, tmp_path / "log", starts=capped_late))["model"]["inferred"]
    assert not (inferred and inferred["user_caps"])


FITTED = {"KTH-SP2-1996.swf.gz": None, "aaicwl-2018Q4.csv.gz": fallow.ClusterOptions(nodes=40, gpus_per_node=8)}


@pytest.mark.parametrize(("name", "cluster"), (FITTED | ({"RICC-2010-2.swf.gz": None} if FULL else {})).items())
def test_public_logs_fit_within_a_quarter_in_their_later_half(name, cluster):
    fit = fallow.simulate_policy(public(f"logs/{name}"), policy="slurm", cluster=cluster).fit
    assert fit.since and fit.replayed.mean_wait_s == pytest.approx(fit.recorded.mean_wait_s, rel=0.25)


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_any_site_runs_every_job_within_its_hardware_and_caps(seed, tmp_path):
    """With jobs that never ran, down time, caps and every kind of priority at once."""
    chance = random.Random(seed)
    pick, rows = chance.choice, submissions(seed, 250, load=1.2)
    for row in rows:
        row |= {
            "QOS": pick(["normal", "high"]),
            "Account": pick(["a1", "a2"]),
            "Partition": pick(["gpu", "gpu", "top"]),
        }
        if chance.random() < 0.1:
            row |= {
                "State": "CANCELLED",
                "Start": "None",
                "End": row["Submit"] + chance.randrange(9000),
                "ElapsedRaw": 0,
            }
    options = [
        f"bf_window={pick([5, 600, 2880])}",
        f"bf_resolution={pick([1, 60, 900])}",
        f"partition_job_depth={pick([0, 2])}",
    ]
    options += [f"bf_max_job_{what}={pick([0, 1, 7])}" for what in ("test", "user", "part", "start")]
    (tmp_path / "conf").write_text(
        "NodeName=n[1-6] CPUs=8 Gres=gpu:4\nPartitionName=gpu Nodes=ALL\n"
        "PartitionName=top Nodes=n[1-3] PriorityTier=2\n"
        + "".join(f"PriorityWeight{factor}={pick([0, 1000])}\n" for factor in ("Age", "Fairshare", "JobSize", "QOS"))
        + f"PriorityDecayHalfLife={pick([0, 60])}\nSchedulerParameters={','.join(options)}\n"
    )
    (tmp_path / "qos").write_text("Name|Priority|MaxTRESPU\nnormal|0|gres/gpu=8\nhigh|9|gres/gpu=8\n")
    (tmp_path / "events").write_text(f"NodeName|TimeStart|TimeEnd|State\nn{pick([1, 6])}|{T0 + HOUR}|Unknown|DOWN\n")
    sources = [write_sacct(tmp_path / "log", rows), tmp_path / "events"]
    cluster = pick([fallow.ClusterOptions(tmp_path / "conf"), OPTIONS])
    slurm = fallow.SlurmOptions([tmp_path / "conf", tmp_path / "qos"], pick(["22.05", "25.11"]), calibrate=False)
    policy = fallow.Policy.named("slurm", placement=pick([None, None, "pool"]))
    schedule = fallow.simulate_policy(sources, policy=policy, cluster=cluster, slurm=slurm).schedule
    jobs = schedule.join(fallow.read_jobs(sources[0]).select("job_id", "user", "qos", "gpus"), on="job_id")
    assert jobs.height >= 0.8 * sum(row["Start"] != "None" for row in rows) and (jobs["start"] >= jobs["submit"]).all()
    for moment in jobs["start"]:
        running = jobs.filter(pl.col("start") <= moment, pl.col("end") > moment)
        assert running["gpus"].sum() <= 24 and running.group_by("user", "qos").agg(pl.sum("gpus"))["gpus"].max() <= 8
