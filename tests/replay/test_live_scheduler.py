"""The model and the generated files against a real Slurm on a fast clock. `make bench` runs the longer cases."""

import re
import shutil
import time
from pathlib import Path

import polars as pl
import pytest
from helpers.sites import EVERY_LEVER, runner_for, write_advice
from helpers.slurm_plans import LOG_PLANS, plans
from helpers.slurm_workload import PROMPT, Job, clock, fast_slurm, run_workload, workload

import fallow
from fallow.formats.cluster.slurm_settings import read_settings
from fallow.recommend.slurm_files.table import make_table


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
        conf = shutil.copy(slurm.folder / "etc/slurm.conf", folder)
        return steady, mixed, (slurm.folder / "log/slurmctld.log").read_text(), conf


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


def test_slurm_takes_the_generated_files_beside_its_own_script(recorded, tmp_path):
    """test_live_levers holds what the module does to jobs."""
    runner = runner_for(recorded[1], files=[recorded[3]])
    table = make_table(runner.scope.jobs, now=int(time.time()))
    write_advice(tmp_path / "advice", runner, EVERY_LEVER, None, table)
    with fast_slurm(PROMPT, advice=tmp_path / "advice") as slurm:
        etc = slurm.folder / "etc"

        def submitted(name, *options):
            number = slurm.submit(name, "-p", "a100", "--gres=gpu:1", *options)
            return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", number).decode()))

        def reload():
            (etc / "job_submit.lua").touch()

        running = read_settings({Path("scontrol"): slurm("scontrol", "show", "config").decode()})
        assert running.scheduling == EVERY_LEVER.apply(runner.earlier, runner.earlier).scheduling
        assert submitted("task0", "-t90")["Nice"] == "0"
        assert "fallow: log only: user slurm" in (slurm.folder / "log/slurmctld.log").read_text()

        # A table in which task0 takes seconds, made as cron would make it.
        slurm.wait_for(submitted("task0", "-t90")["JobId"], ["COMPLETED"])
        fallow.predict_run_times(out=etc / "fallow-table.tsv", now=clock(slurm))
        (etc / "fallow.lua").write_text((etc / "fallow.lua").read_text().replace('mode = "log"', 'mode = "apply"'))
        reload()
        assert int(submitted("task0", "-t90")["Nice"]) < 0
        assert submitted("predict", "-t5")["AdminComment"] == "predicted=1"

        (etc / "fallow-table.tsv").write_text("damaged")
        reload()
        assert submitted("task0", "-t90")["Nice"] == "0"
