"""From a site's log and settings to the model's rules: small cases worked out by hand, and a real busy Slurm."""

from importlib.resources import files

import pytest
from helpers.collections import table, write_collection
from helpers.hand_cases import MINUTE, MULTIFACTOR, NODE, job
from helpers.sites import runner_on
from helpers.support import HOUR, ROOT, T0, refusal, run, run_json, sacct_row, write_sacct

import fallow
from fallow.formats import collection
from fallow.recommend.evaluation.outcome import harm, outcome_of
from fallow.replay.run import replay
from fallow.slurm.features import meets

DATA = ROOT / "tests/data"
TWO_NODES = "NodeName=n1 CPUs=32 Gres=gpu:4 Features=eth\nNodeName=n2 CPUs=32 Gres=gpu:4 Features=ib,big\n"
PREEMPTING = (
    f"{NODE}PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
    "PartitionName=gpu Nodes=n1 PriorityTier=2\nPartitionName=low Nodes=n1\n"
)


def recorded(number, at, eligible, start, minutes, gpus=1, **changes):
    """A job with its times in the record, in minutes."""
    row = sacct_row(number, at * MINUTE, (start - at) * MINUTE, minutes * MINUTE, gpus, TimelimitRaw=60)
    return row | {"Eligible": T0 + eligible * MINUTE} | changes


def test_a_real_slurm_with_preemption_and_maintenance_is_matched():
    result = run_json("simulate", DATA / "busy-site/busy-site.zip", "--policy", "slurm")
    assert result["recorded_mean_wait_s"] == pytest.approx(24 * MINUTE, rel=0.05)
    assert result["mean_wait_s"] == pytest.approx(result["recorded_mean_wait_s"], rel=0.25)
    assert result["preemptions"]["recorded_runs"] == 102
    assert result["preemptions"]["runs"] == pytest.approx(102, rel=0.2)
    assert {row["name"] for row in result["fit"]["by_partition"]} >= {"scavenge", "a100"}


def test_a_blocked_array_does_not_hide_a_small_job_from_backfill():
    cluster = fallow.ClusterOptions(DATA / "array/slurm.conf")
    schedule = fallow.simulate_policy(DATA / "array/jobs.txt.gz", policy="slurm", cluster=cluster).schedule
    small = schedule.filter(job_id="3").row(0, named=True)
    assert small["start"] - small["submit"] <= MINUTE


@pytest.mark.parametrize("line", ["sbatch --array=1-3%1 job.sh", "sbatch job.sh"])
def test_the_replay_releases_throttled_tasks_whether_the_throttle_is_stated_or_not(line, starts):
    """In the record the first task waited for half an hour. In the replay nothing holds it back."""
    rows = [recorded(f"1_{n}", 0, 30 + 10 * n if n else 0, 30 + 10 * n, 10, SubmitLine=line) for n in range(3)]
    assert starts(rows) == {"1_0": 0, "1_1": 10, "1_2": 20}
    assert starts.result["mean_wait_s"] == 0


def test_tasks_that_became_eligible_for_another_reason_keep_those_times(starts):
    rows = [recorded(f"1_{n}", 0, 30 * n, 30 * n, 10) for n in range(3)]
    assert starts(rows) == {"1_0": 0, "1_1": 30, "1_2": 60}


@pytest.mark.parametrize(("eligible", "expected"), [(40, 10), (90, 90)])
def test_a_dependency_follows_the_replay_if_the_record_bears_it_out(eligible, expected, starts):
    parent = recorded(1, 0, 0, 30, 10, SubmitLine="sbatch a.sh")
    child = recorded(2, 1, eligible, eligible, 10, SubmitLine="sbatch -d afterok:1 b.sh")
    assert starts([parent, child]) == {1: 0, 2: expected}


def test_preemptions_are_the_replays_own_and_cost_the_whole_run(starts):
    low = {"Partition": "low"}
    runs = [recorded(1, 0, 0, 0, 5, 4, State="PREEMPTED", **low), recorded(1, 5, 7, 15, 30, 4, **low)]
    assert starts([*runs, recorded(2, 50, 50, 50, 10, 4)], PREEMPTING) == {1: 0, 2: 50}
    assert starts.result["preemptions"] == pytest.approx(
        {"runs": 0, "lost_hours": 0, "recorded_runs": 1, "recorded_lost_hours": 4 * 5 / 60}, abs=0.001
    )
    found = starts([recorded(1, 0, 0, 0, 30, 4, **low), recorded(2, 15, 15, 30, 10, 4)], PREEMPTING)
    assert found == pytest.approx({1: 25, 2: 15}, abs=1)
    assert [end - start for own, start, end in starts.runs if own == 1] == pytest.approx([15, 30], abs=1)
    assert (starts.result["jobs"], starts.result["preemptions"]["runs"]) == (2, 1)
    assert starts.result["preemptions"]["lost_hours"] == pytest.approx(1, abs=0.05)


def test_a_requeued_job_counts_once_where_the_model_does_not_preempt(starts):
    starts([recorded(1, 0, 0, 0, 5, State="PREEMPTED"), recorded(1, 5, 7, 15, 30)])
    assert (starts.result["jobs"], len(starts.runs), starts.result["preemptions"]) == (1, 2, None)


def test_the_last_wait_of_a_job_that_the_record_left_unfinished_counts_on_neither_side(starts):
    low = recorded(1, 0, 0, 0, 15, 4, Partition="low", State="PREEMPTED")
    starts([low, recorded(2, 15, 15, 15, 1, 4)], PREEMPTING)
    assert [own[0] for own in starts.runs] == [1, 1, 2] and starts.runs[1][1] > 17
    assert starts.result["mean_wait_s"] == pytest.approx(starts.result["recorded_mean_wait_s"], abs=20)


@pytest.mark.parametrize(
    ("option", "setting", "runs"), [("", 1, 2), ("--no-requeue", 1, 1), ("", 0, 1), ("--requeue", 0, 2)]
)
def test_a_job_that_cannot_be_requeued_is_cancelled(option, setting, runs, starts):
    low = recorded(1, 0, 0, 0, 30, 4, Partition="low", SubmitLine=f"sbatch {option} a.sh")
    starts([low, recorded(2, 15, 15, 30, 10, 4, SubmitLine="sbatch b.sh")], f"{PREEMPTING}JobRequeue={setting}\n")
    assert [own[0] for own in starts.runs].count(1) == runs and starts.result["preemptions"]["runs"] == 1


def test_more_suspensions_are_a_harm(tmp_path):
    rows = [
        row for n in range(9) for row in (job(2 * n, 99 * n, 30, 0, Partition="low"), job(2 * n + 1, 99 * n + 5, 9, 0))
    ]
    log = write_sacct(tmp_path / "log", [row | {"AllocTRES": "cpu=32,node=1"} for row in rows])
    before, after = (
        outcome_of(replay(today := runner_on(log, tmp_path, PREEMPTING.replace("REQUEUE", mode)).today), today)
        for mode in ("OFF", "SUSPEND,GANG")
    )
    assert (before.suspended_runs, after.suspended_runs, harm(before, after)) == (0, 9, "preemptions")


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [("ib", True), ("ib&eth", False), ("eth|big", True), ("eth|ib&big", True), ("ib|eth&no", False), ("!eth", True),
     ("(eth&big)|(ib&big)", True), ("[eth|no]", False), ("eth*2&ib*1", True), ("i", False)],
)  # fmt: skip
def test_constraints_are_read_from_left_to_right(constraint, expected):
    assert meets(constraint, ("ib", "big")) is expected


def test_features_and_weights_choose_the_node(starts):
    rows = [job(1, 0, 30, 4, Constraints=""), job(2, 1, 10, 4, Constraints="eth")]
    assert starts(rows, TWO_NODES) == {1: 0, 2: 30}
    assert starts(rows, TWO_NODES.replace("eth", "eth Weight=9")) == {1: 0, 2: 1}


def test_a_job_still_runs_if_its_feature_has_left_its_partition(starts):
    conf = TWO_NODES + "PartitionName=gpu Nodes=n1\nPartitionName=other Nodes=n2\n"
    assert starts([job(1, 0, 30, 4, Constraints="ib")], conf) == {1: 0}


def test_a_job_takes_the_first_of_its_partitions_that_has_room(starts):
    conf = TWO_NODES + "PartitionName=gpu Nodes=n1\nPartitionName=other Nodes=n2\n"
    for line, expected in (
        ("sbatch -p gpu,other a.sh", 1),
        ("sbatch a.sh -p gpu,other", 30),
        ("sbatch -p gpu,gone a.sh", 30),
    ):
        assert starts([job(1, 0, 30, 4, SubmitLine=""), job(2, 1, 10, 4, SubmitLine=line)], conf)[2] == expected


def test_max_time_is_the_limit_of_a_job_that_has_none(starts):
    rows = [job(1, 0, 60, 3), job(2, 1, 10, 4), job(3, 2, 5, 1, limit="Partition_Limit")]
    assert starts(rows, NODE + "PartitionName=gpu Nodes=n1 MaxTime=30\n")[3] == 2
    assert starts(rows, NODE + "PartitionName=gpu Nodes=n1 MaxTime=90\n")[3] == 70


def test_nodes_drain_before_maintenance(starts):
    listing = f"Name|Flags|NodeName|TRES|TimeStart|TimeEnd\nm|MAINT|n1|cpu=32|{T0 + HOUR}|{T0 + 2 * HOUR}\n"
    rows = [recorded(1, 0, 0, 0, 5), recorded(2, 10, 10, 120, 20), recorded(3, 20, 20, 20, 5, TimelimitRaw=30)]
    assert starts([row | {"NodeList": "n1"} for row in rows], NODE, listing) == {1: 0, 2: 120, 3: 20}


def test_usage_before_the_period_counts_for_fair_share(starts):
    rows = [job(1, 0, 200, 4), job(2, 300, 60, 4, User="u3"), job(3, 301, 10, 4), job(4, 302, 10, 4, User="u2")]
    conf, since = f"{NODE}{MULTIFACTOR}PriorityWeightFairshare=1000\n", ["--since", T0 + 4 * HOUR]
    assert starts(rows, conf, options=since) == {2: 300, 4: 360, 3: 370}
    assert starts(rows[1:], conf, options=since) == {2: 300, 3: 360, 4: 370}


def collected_starts(*sources):
    result = fallow.simulate_policy(list(sources), policy="slurm")
    return {int(own): (start - T0) / MINUTE for own, start in result.schedule.select("job_id", "start").iter_rows()}


@pytest.mark.parametrize(("used_s", "first"), [(600, 3), (900_000, 4)])
def test_sshare_adds_the_usage_that_the_log_lacks(used_s, first, tmp_path):
    rows = [job(2, 0, 60, 4, User="u3"), job(3, 1, 10, 4), job(4, 2, 10, 4, User="u2")]
    shares = [("a1", user, seconds) for user, seconds in (("u1", used_s), ("u2", 600), ("u3", 3600))]
    more = {
        collection.CONFIG: f"ClusterName=lab\n{MULTIFACTOR}PriorityWeightFairshare=1000\n".encode(),
        collection.SHARES: table(("Account", "User", "RawUsage"), shares),
    }
    found = collected_starts(write_collection(tmp_path / "c.zip", 0, 2 * HOUR, rows, {"n1": 4}, more=more))
    assert found[first] == 60


def test_the_replay_follows_a_limit_that_changed(tmp_path):
    def saved(name, hours, most, rows):
        more = {
            collection.CONFIG: b"ClusterName=lab\nAccountingStorageEnforce=limits\n",
            collection.QOS: table(("Name", "MaxJobsPU"), [("normal", most)]),
        }
        rows = [job(*row, 30, 1, QOS="normal") for row in rows]
        return write_collection(tmp_path / name, *(HOUR * hour for hour in hours), rows, {"n1": 4}, more=more)

    sources = saved("a.zip", (0, 2), 1, [(1, 0), (2, 1)]), saved("b.zip", (2, 4), 2, [(3, 130), (4, 131)])
    assert collected_starts(*sources) == {1: 0, 2: 30, 3: 130, 4: 131}
    assert "settings have changed" in run("simulate", *sources, "--policy", "slurm").stderr


def test_a_node_serves_until_it_is_retired(tmp_path):
    first = write_collection(tmp_path / "a.zip", 0, 2 * HOUR, [job(1, 0, 30, 4), job(2, 1, 30, 4)], {"n1": 4, "n2": 4})
    second = write_collection(
        tmp_path / "b.zip", 2 * HOUR, 4 * HOUR, [job(3, 130, 30, 4), job(4, 131, 9, 4)], {"n1": 4}
    )
    assert collected_starts(first, second) == {1: 0, 2: 1, 3: 130, 4: 160}


def module(mode, settings='predictor = "limit",\nhead_start = 3000,\nlarge_s = 3600,\n'):
    text = files("fallow.recommend").joinpath("templates/fallow.lua").read_text()
    return text.replace("--SETTINGS\n", settings).replace('mode = "log"', f'mode = "{mode}"')


@pytest.mark.parametrize(("mode", "first"), [("log", 2), ("apply", 3)])
def test_an_installed_module_gives_its_head_start(mode, first, starts):
    rows = [job(1, 0, 60, 4), job(2, 1, 10, 4, limit=600), job(3, 2, 10, 4)]
    assert starts(rows, f"{NODE}{MULTIFACTOR}PriorityWeightAge=1000\n", module(mode))[first] == 60


def test_a_damaged_module_is_refused(tmp_path):
    (tmp_path / "fallow.lua").write_text(module("apply", "head_start = many,\n"))
    log = write_sacct(tmp_path / "log", [job(1, 0, 10, 1)])
    assert "head_start is not a whole number" in refusal(
        "simulate", log, "--policy=slurm", "--slurm-config", tmp_path / "fallow.lua"
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"nodes": 2}, ["TopologyPlugin=topology/tree"]),
        ({"Partition": "shared"}, ["OverSubscribe=FORCE:4 in a partition"]),
        ({"QOS": "odd"}, ["the limit UsageThres"]),
    ],
)
def test_an_unmodelled_setting_is_listed_only_if_a_job_is_subject_to_it(changes, expected, starts):
    conf = f"{TWO_NODES}TopologyPlugin=topology/tree\nPartitionName=gpu Nodes=ALL\n"
    conf += "PartitionName=shared Nodes=n1 OverSubscribe=FORCE:4\n"
    starts([job(1, 0, 10, 4, **{"QOS": "normal"} | changes)], conf, "Name|Priority|UsageThres\nnormal|0|\nodd|0|0.5\n")
    assert starts.result["model"]["unmodelled"] == expected
