"""What Fallow writes for Slurm keeps what it does not mean to change, and is written only where it is safe."""

import dataclasses
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from helpers.busy_log import CLUSTER, OPTIONS, scheduled, submissions
from helpers.sites import (
    EVERY_LEVER,
    HARDWARE,
    LIMITS,
    PLAIN,
    association_listing,
    changes,
    options,
    qos_listing,
    runner_for,
    runner_on,
)
from helpers.support import CAPTURES, HOUR, run, run_json, undocumented
from hypothesis import example, given
from hypothesis import strategies as st

import fallow
from fallow.formats.cluster.slurm_settings import read_settings
from fallow.recommend.search.shortlist import shortlist
from fallow.recommend.slurm_files.writing import write_for_slurm
from fallow.replay.changes.backfill import BackfillChange
from fallow.replay.changes.base import Sizing, all_kinds
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.priority import PriorityChange
from fallow.replay.changes.share_gpus import shard_obstacle
from fallow.replay.changes.user_cap import UserCap
from fallow.slurm import missing
from fallow.slurm.scheduling import WEIGHTS

HEAD_START, CAP, SHARDS = changes(head_start_s=4 * HOUR), changes(user_cap=12), fallow.SharingPlan()
LISTINGS = qos_listing(), association_listing()
SMALL_WEIGHTS = "PriorityWeightAge=10\nPriorityWeightQOS=30\n"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return scheduled(submissions(1, 300), tmp_path_factory.mktemp("busy") / "log")


@pytest.fixture
def site(log, tmp_path):
    return lambda *texts, **more: runner_on(log, tmp_path, *texts, **more)


def written(runner, change):
    found = write_for_slurm(change, None, runner)
    assert found.missing == ()
    return found.configuration


def offered(runner):
    sizing = Sizing(runner.earlier, 4 * HOUR, runner.scope)
    obstacles = {kind: kind.obstacle(sizing) or "" for kind in all_kinds()}
    found = [ChangeSet(option) for kind, why in obstacles.items() if not why for option in kind.options(sizing)]
    return [*found, *shortlist(sizing)], " ".join(obstacles.values())


def put_in(settings, lines):
    """As an operator would: each line replaces its key, and one that was not set goes."""
    settings = dict(settings)
    for line in lines:
        key, value, remark = re.fullmatch(r'(\w+)=("[^"]*"|\S+)(  # was not set)?', line).groups()
        settings[key.lower()] = None if remark else value
    return {key: value for key, value in settings.items() if value is not None}


def as_text(settings):
    return "".join(f"{key}={value}\n" for key, value in settings.items()) + HARDWARE


def items(*choices):
    return st.lists(st.sampled_from(choices), min_size=1, max_size=5, unique=True).map(",".join)


CONFS = st.fixed_dictionaries(
    {
        "clustername": st.just("lab"),
        "accountingstoragetres": items("gres/gpu:a100", "license/x").map("gres/gpu,".__add__),
    },
    optional={key.lower(): st.sampled_from(["0", "3", "0010", "1000", "100000"]) for key in WEIGHTS}
    | {
        "prioritytype": st.sampled_from(["priority/basic", "priority/multifactor"]),
        "priorityfavorsmall": st.sampled_from(["yes", "NO", "True"]),
        "prioritymaxage": st.sampled_from(["1-0", "30-0"]),
        "priorityweighttres": items("CPU=1000", "Mem=0.10", "GRES/gpu:a100=7", "License/x=-2.5", "GRES/gpu=40"),
        "schedulerparameters": items(
            *("BF_Continue", "bf_interval=60", "bf_max_time=90", "bf_window=2880", "bf_window=60", "bf_max_job_test=0"),
            *("bf_min_prio_reserve=500", "max_rpc_cnt=150", "defer", "bf_busy_nodes", "time_min_as_soft_limit"),
        ),
        "selecttypeparameters": items("CR_LLN", "LL_SHARED_GRES", "CR_Pack_Nodes").map("CR_Core,".__add__),
        "preemptparameters": items("youngest_first", "min_exempt_priority=70"),
        "jobsubmitplugins": st.sampled_from(["lua", "job_submit/lua", "evaluate", "require_timelimit,throttle"]),
        "grestypes": st.sampled_from(["gpu", "nic,GPU"]),
        "accountingstorageenforce": st.just("limits"),
    },
)
LEVERS = (
    ["head_start_s", "predictor"], ["age_factor"], ["fair_share_s"], ["small_first_s"], ["bf_job_part_count_reserve"],
    ["bf_min_age_reserve_s"], ["bf_window_s", "bf_resolution_s"], ["bf_interval_s"], ["bf_max_job_test"],
    ["bf_max_job_user"], ["packing"], ["short_pool_pct", "short_pool_s"], ["user_cap"],
)  # fmt: skip
CHANGES = st.lists(st.sampled_from(LEVERS), min_size=1).map(
    lambda chosen: changes(**{name: getattr(EVERY_LEVER, name) for names in chosen for name in names})
)


def test_the_levers_cover_every_setting_of_every_change():
    searched = {field.name for kind in all_kinds() if kind.kind == "scheduling" for field in dataclasses.fields(kind)}
    assert {name for names in LEVERS for name in names} == searched - {"sharing"}


@example(
    conf={"clustername": "lab", "priorityweightage": "3", "preemptparameters": "min_exempt_priority=70"}
    | {"accountingstoragetres": "gres/gpu", "accountingstorageenforce": "limits"},
    change=changes(head_start_s=HOUR, predictor="learned"),
    shares=False,
    cap=-1,
    threshold=0,
)
@given(conf=CONFS, change=CHANGES, shares=st.booleans(), cap=st.sampled_from([-1, 3, 20]), threshold=st.integers(-1, 9))
def test_applying_and_undoing_any_change_leaves_any_configuration_as_it_was(
    log, tmp_path_factory, conf, change, shares, cap, threshold
):
    limits = {"MaxTRESPerUser=gres/gpu": cap, "MinPrioThresh": threshold}
    row = {
        "MaxTRESPU": f"cpu=9,gres/gpu={cap}" if cap >= 0 else "cpu=9",
        "MinPrioThres": threshold if threshold >= 0 else "",
    }
    runner = runner_on(
        log, tmp_path_factory.mktemp("site"), as_text(conf), qos_listing(normal=row), association_listing()
    )
    found = write_for_slurm(change, SHARDS if shares else None, runner)
    parts = [part for part in (found.configuration, found.shards) if part]
    assert len(parts) == 1 + shares

    changed = put_in(conf, (line for part in parts for line in part.lines))
    assert put_in(changed, (line for part in parts for line in part.undo_lines)) == conf
    assert (
        read_settings({Path("conf"): as_text(changed)}, (24, 11)).scheduling
        == change.apply(runner.earlier, runner.earlier).scheduling
    )
    # An undo line that is pasted whole, in place of being deleted, must mean the same.
    pasted = as_text(changed) + "".join(f"{line}\n" for part in parts for line in part.undo_lines)
    assert read_settings({Path("conf"): pasted}, (24, 11)).scheduling == runner.today.site.scheduling
    for key in ("schedulerparameters", "selecttypeparameters", "preemptparameters", "jobsubmitplugins", "grestypes"):
        old, new = (
            {item.partition("=")[0].lower() for item in side.get(key, "").split(",")} for side in (conf, changed)
        )
        assert old - new <= {"", "cr_lln" if change.packing else ""}

    def after(state, commands):
        settings = (shlex.split(command)[-1].rpartition("=") for command in commands)
        return state | {name: int(value) for name, _, value in settings}

    capped = after(limits, found.configuration.commands)
    assert after(capped, found.configuration.undo_commands) == limits
    assert cap < 0 or capped["MaxTRESPerUser=gres/gpu"] <= cap


def test_scaled_weights_keep_every_resource_and_take_the_thresholds_along(site):
    conf = (
        "PriorityWeightTRES=CPU=1,GRES/gpu:a100=7,License/solver=0.25\nPreemptParameters=min_exempt_priority=70\n"
        "SchedulerParameters=defer,bf_min_prio_reserve=5\n"
    )
    runner = site(PLAIN + LIMITS + SMALL_WEIGHTS + conf, qos_listing(low={"MinPrioThres": 8}), association_listing())
    found = written(runner, HEAD_START)
    assert found.lines == (
        "PriorityWeightAge=1000",
        "PriorityWeightQOS=3000",
        "PriorityWeightTRES=CPU=100,GRES/gpu:a100=700,License/solver=25",
        "SchedulerParameters=defer,bf_min_prio_reserve=500",
        "PreemptParameters=min_exempt_priority=7000",
        "JobSubmitPlugins=lua",
    )
    assert "PriorityWeightTRES=CPU=1,GRES/gpu:a100=7,License/solver=0.25" in found.undo_lines
    assert found.commands == ("sacctmgr -i modify qos where name=low set MinPrioThresh=800",)
    assert "head_start = 24," in found.module


@pytest.mark.parametrize(
    ("today", "change", "line"),
    [
        ("defer", changes(bf_interval_s=15), "defer,bf_interval=15,bf_continue,bf_max_time=30"),
        ("bf_max_time=200,bf_continue", changes(bf_interval_s=15), "bf_max_time=200,bf_continue,bf_interval=15"),
        (
            "bf_interval=60",
            changes(bf_max_job_test=2000),
            "bf_interval=60,bf_max_job_test=2000,bf_continue,bf_max_time=240",
        ),
        ("defer", changes(bf_window_s=48 * HOUR), "defer,bf_window=2880,bf_continue"),
        ("defer", changes(bf_job_part_count_reserve=2), "defer,bf_job_part_count_reserve=2"),
    ],
)
def test_a_backfill_cycle_keeps_the_time_to_finish(today, change, line, site):
    assert written(site(f"{PLAIN}SchedulerParameters={today}\n"), change).lines == (f"SchedulerParameters={line}",)


def test_no_lever_switches_backfill_on_or_is_ignored_by_it(site):
    tried, why = offered(site(PLAIN + "SchedulerParameters=bf_interval=-1\n"))
    assert tried and not any(change.find(BackfillChange) for change in tried) and "backfill is switched off" in why
    assert any(change.bf_max_job_user for change in offered(site(PLAIN))[0])
    assert not any(c.bf_max_job_user for c in offered(site(PLAIN + "SchedulerParameters=bf_max_job_assoc=9\n"))[0])


BASIC = PLAIN.replace("multifactor", "basic") + LIMITS
BY_QOS, BY_PARTITION = (f"{PLAIN}PreemptType=preempt/{plugin}\n" for plugin in ("qos", "partition_prio"))
SCALED = PLAIN + LIMITS + SMALL_WEIGHTS


@pytest.mark.parametrize(
    ("texts", "why"),
    [
        ([BY_QOS + "PreemptMode=REQUEUE,WITHIN\n"], "decides preemption"),
        ([BY_QOS, qos_listing(low={"PreemptMode": "cancel,within"})], "decides preemption"),
        ([BY_PARTITION + "PreemptMode=CANCEL,PRIORITY\n"], "decides preemption"),
        ([BY_PARTITION + "PartitionName=low Nodes=n1 PreemptMode=REQUEUE,PRIORITY\n"], "decides preemption"),
        ([BY_PARTITION + "PreemptParameters=min_exempt_priority=900\n"], "decides preemption"),
        ([BY_PARTITION + "PreemptMode=REQUEUE\n"], None),
        ([PLAIN + "PreemptMode=WITHIN\n"], None),
        ([BASIC, qos_listing(normal={"GrpTRESMins": "cpu=100"})], "would switch on GrpTRESMins"),
        ([BASIC, association_listing(GrpWall="10-0")], "would switch on GrpTRESMins"),
        ([BASIC + "SchedulerParameters=bf_min_prio_reserve=900000\n"], "could stay below"),
        ([SCALED + "PrioritySiteFactorPlugin=site_factor/own\n"], "site factor"),
        ([SCALED, association_listing(MinPrioThres=4)], "associations' MinPrioThreshold"),
        ([SCALED, qos_listing(a={"MinPrioThres": 4}), association_listing(clusters=("lab", "b"))], "other clusters"),
    ],
)
def test_priorities_stay_as_they_are_where_a_change_could_harm_jobs(texts, why, site):
    tried, obstacles = offered(site(*texts))
    assert tried and any(change.find(PriorityChange) for change in tried) == (why is None)
    assert why is None or why in obstacles


def test_a_cap_tightens_only_and_only_the_qos_that_jobs_used(tmp_path):
    rows = [row | {"QOS": ("normal", "tight", "loose", "gone")[row["JobID"] % 4]} for row in submissions(1, 300)]
    listing = qos_listing(tight={"MaxTRESPU": "gres/gpu=8"}, loose={"MaxTRESPU": "gres/gpu=20"}, unused={})
    runner = runner_on(scheduled(rows, tmp_path / "log"), tmp_path, PLAIN + LIMITS, listing, association_listing())
    found = written(runner, CAP)
    assert [command.split(" where ")[1] for command in (*found.commands, *found.undo_commands[::-1])] == [
        "name=normal set MaxTRESPerUser=gres/gpu=12",
        "name=loose set MaxTRESPerUser=gres/gpu=12",
        "name=normal set MaxTRESPerUser=gres/gpu=-1",
        "name=loose set MaxTRESPerUser=gres/gpu=20",
    ]
    both = runner_on(tmp_path / "log", tmp_path, f"{PLAIN}{LIMITS}PartitionName=p Nodes=n1 QOS=normal\n", listing)
    assert "serves both jobs and a partition" in offered(both)[1]


@pytest.mark.parametrize(
    ("texts", "why"),
    [
        ([PLAIN + LIMITS, *LISTINGS], None),
        ([PLAIN + LIMITS, association_listing(clusters=("lab", "other"))], "other clusters share"),
        ([PLAIN + LIMITS, qos_listing(normal={"Flags": "Relative", "MaxTRESPU": "gres/gpu=10"})], "percentages"),
        ([PLAIN + LIMITS, qos_listing(other={})], "does not name each job's QOS"),
        ([PLAIN + LIMITS + "AccountingStorageTRES=cpu\n"], "does not include gres/gpu"),
        ([PLAIN], "does not include limits"),
    ],
)
def test_no_cap_is_offered_that_could_loosen_one_or_reach_another_cluster(texts, why, site):
    tried, obstacles = offered(site(*texts))
    assert any(change.user_cap for change in tried) == (why is None) and (why is None or why in obstacles)


def test_no_cap_is_below_any_job_or_for_part_of_a_cluster(log):
    runner = runner_for(log, OPTIONS)

    def caps(**columns):
        scope = replace(runner.scope, jobs=runner.scope.jobs.with_columns(**columns))
        return [option.user_cap for option in UserCap.options(Sizing(runner.earlier, HOUR, scope))]

    first = pl.int_range(pl.len()) < 2
    parts = pl.when(first).then(pl.format("7+{}", pl.int_range(pl.len()))).otherwise("job_id")
    assert caps() == [12, 18] and caps(gpus=pl.when(first).then(14).otherwise("gpus")) == [18]
    assert caps(job_id=parts, gpus=pl.when(first).then(7).otherwise("gpus")) == [18]
    assert "left out" in UserCap.obstacle(Sizing(runner.earlier, HOUR, replace(runner.scope, only_partitions=("gpu",))))


@pytest.mark.parametrize(
    ("version", "is_barred"),
    [("22.05", True), ("23.02.8", True), ("23.11.6", True), ("23.11.7", False), ("24.05", False), ("23.11", False)],
)
def test_no_shards_for_a_slurm_with_the_known_faults(version, is_barred, site):
    runner = site(PLAIN, version=version)
    found = write_for_slurm(None, SHARDS, runner)
    assert bool(shard_obstacle(runner.today.site)) == is_barred
    assert bool(found.shards) == bool(found.sharing_module) == (version in ("23.11.7", "24.05"))


def scontrol(version, **settings):
    text = (CAPTURES / f"slurm-{version}/scontrol-config.txt").read_text()
    return HARDWARE + text + "".join(f"{key} = {value}\n" for key, value in settings.items())


OLD_QOS = "Name|Priority|Flags|PreemptMode|MaxTRESPU|MinTRES\nnormal|0||cluster||\n"
LLN = {"SelectTypeParameters": "CR_CORE_MEMORY,CR_LLN"}


@pytest.mark.parametrize(
    ("texts", "version", "change", "needed"),
    [
        ([HARDWARE], "24.11", changes(bf_job_part_count_reserve=1), ["CONFIG", "QOS", "ASSOCIATIONS"]),
        ([PLAIN], None, HEAD_START, []),
        (["ClusterName=lab\n" + HARDWARE], None, HEAD_START, ["VERSION"]),
        ([BY_QOS], "24.11", HEAD_START, ["QOS"]),
        ([SCALED, OLD_QOS, association_listing()], "24.11", HEAD_START, ["QOS"]),
        ([BASIC], "24.11", HEAD_START, ["QOS", "ASSOCIATIONS"]),
        ([PLAIN + LIMITS], "24.11", CAP, ["QOS", "ASSOCIATIONS"]),
        ([PLAIN + LIMITS, OLD_QOS, "Account|User|Share\nroot||1\n"], "24.11", CAP, ["ASSOCIATIONS"]),
        ([PLAIN + LIMITS], None, changes(sharing=SHARDS), ["VERSION", "QOS"]),
        ([scontrol("22.05", **LLN)], None, changes(packing=True), ["SLURM_CONF"]),
        ([scontrol("24.11", **LLN)], None, changes(packing=True), []),
        ([scontrol("24.11", PriorityType="priority/basic"), *LISTINGS], None, HEAD_START, ["SLURM_CONF"]),
    ],
)
def test_nothing_is_written_without_the_settings_that_show_it_safe(texts, version, change, needed, site):
    runner = site(*texts, version=version)
    found = write_for_slurm(None, change.sharing, runner) if change.sharing else write_for_slurm(change, None, runner)
    assert list(found.missing) == [getattr(missing, name) for name in needed]
    assert bool(found.configuration or found.shards or found.sharing_module) == (not needed)


def test_no_pool_is_written_for_nodes_whose_names_are_made_up(log, tmp_path):
    (tmp_path / "conf").write_text(PLAIN)
    found = write_for_slurm(
        changes(short_pool_pct=10, short_pool_s=HOUR), None, runner_for(log, OPTIONS, [tmp_path / "conf"])
    )
    assert (found.configuration, found.missing) == (None, (missing.NODES,))


def test_a_log_alone_gets_a_winner_and_the_commands_but_no_file_for_slurm(tmp_path):
    log, out = scheduled(submissions(1), tmp_path / "log"), tmp_path / "advice"
    shown = run("recommend", log, *CLUSTER, "--out", out).stdout
    record, note = json.loads((out / "recommendation.json").read_text()), (out / "NOTE.md").read_text()
    assert record["best"] and record["configuration"] is None and not undocumented(record)
    assert {file.name for file in out.rglob("*.*")} == {"NOTE.md", "recommendation.json", "scenario.json"}
    assert "## Apply" not in note
    assert record["missing"][0]["command"] == "scontrol show config > config.txt"
    assert all(f"{found['command']}\n" in text for found in record["missing"] for text in (shown, note))
    assert run_json("recommend", log, *options(tmp_path, PLAIN), "--out", out)["missing"] == []
    assert (out / "slurm-changes.conf").exists()
    assert not any(re.search("(?i)time_?min", file.read_text()) for file in out.rglob("*.*"))
