"""The model and the generated files against a real Slurm on a fast clock. `make bench` runs the longer cases."""

import re
import time
from dataclasses import replace

import polars as pl
import pytest
from busy_log import scheduled, submissions
from slurm_plans import LOG_PLANS, plans
from slurm_workload import PROMPT, Job, clock, fast_slurm, run_workload, workload

import fallow
from fallow.api.inputs import read_history, scope_of
from fallow.ingest.site import running_site, stated_site
from fallow.recommend.changes import Change, setup_for
from fallow.recommend.configuration import configuration_for
from fallow.recommend.lab import Lab
from fallow.recommend.table import make_table
from fallow.replay.problem import prepare
from fallow.replay.slurm.baseline import establish

HOUR = 3600


def job(at_s, run_s, gpus, minutes, *options, nodes=1):
    return Job(
        at_s, run_s, ("-p", "a100", f"-N{nodes}", f"-c{4 * gpus}", f"--gres=gpu:{gpus}", f"-t{minutes}", *options)
    )


# No start turns on a few seconds, so two runs agree. Some jobs backfill, and whole-node reservations hold others back.
STEADY = [
    job(0, 420, 3, 20, nodes=4),
    job(20, 200, 4, 10, nodes=3),
    job(40, 150, 2, 10),
    job(60, 200, 1, 120),
    job(80, 100, 1, 5),
    job(100, 100, 1, 5, nodes=2),
    job(120, 120, 4, 60),
    job(140, 90, 1, 90),
]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with fast_slurm(LOG_PLANS) as slurm:
        steady = run_workload(slurm, STEADY, folder / "steady.zip")
        (slurm.folder / "log/slurmctld.log").write_text("")
        mixed = run_workload(slurm, workload(1, 30, load=5, mean_run_s=500), folder / "mixed.zip")
        return steady, mixed, (slurm.folder / "log/slurmctld.log").read_text()


def test_the_model_starts_jobs_when_slurm_does(recorded):
    result = fallow.simulate_policy(recorded[0], policy="slurm")
    both = result.schedule.join(
        fallow.read_jobs(recorded[0]).select("job_id", real=pl.col("start").dt.epoch("s")), on="job_id"
    )
    assert both.height == len(STEADY) and (both["start"] - both["real"]).abs().max() <= 60
    assert result.stats.mean_wait_s == pytest.approx(result.recorded_mean_wait_s, rel=0.1)
    # A model that reserved single GPUs would let the long one-GPU jobs start at once.
    assert fallow.simulate_policy(recorded[0], policy="easy").stats.mean_wait_s < 0.8 * result.recorded_mean_wait_s


def test_the_model_plans_the_reservations_that_slurm_logs(recorded):
    version = fallow.simulate_policy(recorded[1], policy="slurm").model.slurm_version
    cycles = list(plans(recorded[2], recorded[1], modern=version >= "24.11"))
    assert sum(len(real) for real, _ in cycles) >= 50
    # The record and the controller can differ by a second, which moves a slot that lies on an edge.
    assert sum(real == modelled for real, modelled in cycles) >= 0.8 * len(cycles)


def every_lever(collection, folder):
    """The files for a change that pulls every kind of lever, made for a Slurm that has soft limits."""
    history = read_history(collection, None, fallow.Filter(), None)
    scope = scope_of(history, None, fallow.Filter())
    options = fallow.SlurmOptions(version="24.11")
    site = stated_site(options, fallow.ClusterOptions(), history, scope.cluster, timezone=None)
    lab = Lab(
        establish(prepare(scope.jobs, scope.cluster), scope, site, fallow.Policy.named("slurm"), calibrated=False),
        scope,
        HOUR,
    )
    change = Change(
        head_start_s=HOUR, soft_margin=1.0, predictor="learned", fair_share_s=HOUR, small_first_s=HOUR,
        bf_job_part_count_reserve=2, bf_min_age_reserve_s=60, bf_window_s=48 * HOUR, bf_resolution_s=120,
        bf_interval_s=15, bf_max_job_test=900, bf_max_job_user=50, packing=True, short_pool_pct=10,
        short_pool_s=HOUR, user_cap=14,
    )  # fmt: skip
    log = scheduled(submissions(1, 400), folder / "log")
    result = fallow.recommend_changes(log, cluster=fallow.ClusterOptions(nodes=6, gpus_per_node=4))
    configuration = configuration_for(setup_for(change, lab.earlier), lab.world)
    table = make_table(history.jobs, now=int(time.time()), soft_limits=False)
    fallow.write_recommendation(replace(result, configuration=configuration, table=table), folder / "advice")
    return folder / "advice", setup_for(change, lab.earlier).scheduling


def test_slurm_takes_the_generated_files_beside_its_own_script(recorded, tmp_path):
    advice, scheduling = every_lever(recorded[1], tmp_path)
    with fast_slurm(PROMPT, advice=advice) as slurm:
        etc = slurm.folder / "etc"

        def submitted(name, *options, script="true"):
            number = slurm.submit(name, "-p", "a100", "--gres=gpu:1", *options, script=script)
            return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", number).decode()))

        def reload():
            (etc / "job_submit.lua").touch()

        assert running_site().scheduling == scheduling and b"gres/gpu=14" in slurm("sacctmgr", "-nP", "show", "qos")
        assert submitted("task0", "-t90")["Nice"] == "0"
        assert "fallow: log only: user slurm" in (slurm.folder / "log/slurmctld.log").read_text()

        # A table in which task0 takes seconds, made as cron would make it.
        slurm.wait_for(submitted("task0", "-t90")["JobId"], ["COMPLETED"])
        has_soft_limits = fallow.predict_run_times(out=etc / "fallow-table.tsv", now=clock(slurm)).soft_limits
        assert has_soft_limits == (running_site().version >= (23, 11))
        (etc / "fallow.lua").write_text((etc / "fallow.lua").read_text().replace('mode = "log"', 'mode = "apply"'))
        reload()
        outrun = submitted("task0", "-t90", script="exec sleep 240")
        assert int(outrun["Nice"]) < 0 and outrun["ExcNodeList"] == "a4"
        assert outrun["TimeMin"] == ("00:01:00" if has_soft_limits else "N/A")
        own = submitted("task0", "-t90", "--nice=7", "--time-min=80")
        assert (own["Nice"], own["TimeMin"]) == ("7", "01:20:00")
        assert submitted("predict", "-t5")["AdminComment"] == "predicted=1"
        slurm.wait_for(outrun["JobId"], ["COMPLETED"])
        assert slurm("sacct", "-XnP", "-oTimelimitRaw", "-j", outrun["JobId"]).strip() == b"90"

        (etc / "fallow-table.tsv").write_text("damaged")
        reload()
        assert [submitted("task0", "-t90")[field] for field in ("Nice", "TimeMin")] == ["0", "N/A"]
