"""Predictions, their table, and the Lua module that reads it, under both versions of Lua that Slurm is built with."""

import json
import random
import re
import shutil
import subprocess
import time
from dataclasses import replace

import polars as pl
import pytest
from helpers.sites import scope_for
from helpers.support import HOUR, ROOT, T0, refusal, run_json, sacct_row, seeds, write_sacct

import fallow
from fallow.recommend.slurm_files.submit_module import HOOK, module_text
from fallow.recommend.slurm_files.table import make_table
from fallow.replay.prediction import predict
from fallow.replay.scenario import build_scenario
from fallow.replay.slurm.submit import SubmitRule
from fallow.slurm.site import Site

NAMES = ["train-1", "train-22", '"]]) os.exit(3) --', "tab\there", "100%s\\", "训练🚀", "end\t0", ""]
USERS = ["ann", "o'brien", "x%41", "Ünal"]
RULE = SubmitRule("learned", head_start=10_000, large_s=2000.0)
NODES = "NodeName=n[1-4] CPUs=16 Gres=gpu:4\n"
JOB = {"user_name": "ann", "name": "train-3", "time_limit": 600, "tres_per_node": "gres/gpu:1"}


def history(seed, count=300):
    chance, rows = random.Random(seed), []
    for number in range(count):
        user, name, limit = chance.choice(USERS), chance.choice(NAMES), chance.choice((30, 600))
        run = min(limit * 60, round(60 * (1 + USERS.index(user)) * (1 + NAMES.index(name)) * chance.uniform(0.3, 3)))
        tres = f"cpu={chance.choice((1, 8))},gres/gpu={chance.choice((0, 1, 4))},node=1"
        state = "TIMEOUT" if run == limit * 60 else "COMPLETED"
        more = {"User": user, "JobName": name, "TimelimitRaw": limit, "AllocTRES": tres, "State": state}
        rows.append(sacct_row(number, number * 400, chance.randrange(900), run, **more))
    return rows


def as_lua(value):
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:03}" for byte in value.encode()) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {as_lua(item)}" for name, item in value.items()) + "}"
    return "{" + ", ".join(map(as_lua, value)) + "}" if isinstance(value, list) else repr(value)


class Controller:
    """A folder like /etc/slurm, with the module installed beside a site's own script."""

    def __init__(self, folder, lua):
        self.folder, self.lua, self.table = folder, lua, folder / "fallow-table.tsv"
        (folder / "slurm.conf").write_text(NODES)
        own = 'function slurm_job_submit(job) return job.name == "banned" and slurm.ERROR or slurm.SUCCESS end'
        (folder / "job_submit.lua").write_text("\n".join([own, *HOOK]).replace("/etc/slurm", str(folder)))
        self.partitions = {
            "gpu": {"flag_default": 1, "default_time": 90, "max_time": 2880, "nodes": "n[1-4]"},
            "open": {"flag_default": 0, "max_time": 2**32 - 1, "nodes": "n[1-4]"},
        }
        self.learn(history(0))

    def learn(self, rows, rule=RULE, mode="apply", partitions=()):
        scope = scope_for(write_sacct(self.folder / "log", rows), fallow.ClusterOptions(self.folder / "slurm.conf"))
        self.jobs, today = scope.jobs, build_scenario(scope, Site(), fallow.Policy())
        self.shares = dict(today.jobs.select("job_id", "share").iter_rows())
        module = module_text(replace(today, submit=rule), partitions)
        assert module.count('mode = "log"') == 1
        module = module.replace('mode = "log"', f'mode = "{mode}"').replace("/etc/slurm", str(self.folder))
        (self.folder / "fallow.lua").write_text(module)
        self.refresh()

    def refresh(self, as_of=None, *, age_s=0):
        """The table as of that moment, but dated `age_s` before now."""
        text = make_table(self.jobs, now=as_of or 2**40).text
        self.table.write_text(re.sub(r"\d{10}", str(int(time.time()) - age_s), text, count=1))

    def submit(self, *jobs):
        (self.folder / "jobs.lua").write_text(f"return {as_lua(list(jobs))}, {as_lua(self.partitions)}")
        command = [self.lua, ROOT / "tests/tools/submit.lua", self.folder / "job_submit.lua", self.folder / "jobs.lua"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        self.log = done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def changes(self, **job):
        """The fields that the module sets."""
        (result,) = self.submit(JOB | job)
        assert result.pop("result") == 0
        return result


@pytest.fixture(params=["lua5.1", "lua5.4"])
def controller(request, tmp_path):
    if not shutil.which(request.param):
        pytest.skip(f"needs Lua: apt-get install {request.param}")
    return Controller(tmp_path, request.param)


def predictions(rows, tmp_path):
    jobs = fallow.read_jobs(write_sacct(tmp_path / "log", rows))
    return predict(jobs).with_columns(jobs["job_id"].cast(int)).sort("job_id")


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_a_run_time_cannot_alter_a_prediction_made_before_it_is_known(seed, tmp_path):
    rows = history(seed)
    before = predictions(rows, tmp_path)
    moment = T0 + random.Random(seed).randrange(5, 25) * HOUR
    for row in rows:
        if row["End"] > moment:
            row |= {"End": row["End"] + 999, "ElapsedRaw": row["ElapsedRaw"] + 999, "State": "FAILED"}
    # Jobs submitted in the hour from `moment` on still get the table of that moment.
    known = sum(row["Submit"] < moment + HOUR for row in rows)
    after = predictions(rows, tmp_path)
    assert after.head(known).equals(before.head(known)) and not after.equals(before)


def test_predictions_by_hand(tmp_path):
    def last(*rows):
        return predictions([*rows, sacct_row(9, 40 * HOUR)], tmp_path).drop("job_id").row(-1)

    two = sacct_row(1, run=100), sacct_row(2, HOUR, run=300)
    assert last(sacct_row(1, -31 * 24 * HOUR, run=100)) == (36_000, 36_000, 36_000)
    limit, last_two, learned = last(*two)
    assert (limit, last_two) == (36_000, 200) and 100 < learned < 300
    # A job that timed out after an hour needs more than that.
    timed_out = [sacct_row(n, n * HOUR, TimelimitRaw=60, State="TIMEOUT") for n in range(3)]
    assert min(last(*timed_out)) > HOUR
    # A requeued job keeps its first prediction, and its broken runs teach nothing.
    assert last(*two, sacct_row(9, -HOUR, run=50, State="REQUEUED")) == (36_000, 36_000, 36_000)
    assert last(*two, sacct_row(3, 2 * HOUR, run=5, State="NODE_FAIL")) == last(*two)


@pytest.mark.parametrize("predictor", ["limit", "last-two", "learned"])
def test_the_module_does_what_was_scored(predictor, controller):
    rule = replace(RULE, predictor=predictor)
    controller.learn(history(1), rule)
    jobs = controller.jobs.with_columns(predict(controller.jobs)).with_columns(
        share=pl.col("job_id").replace_strict(controller.shares),
        limit_s="time_limit_s",
        hour=pl.col("submit").dt.truncate("1h"),
    )
    jobs = jobs.with_columns(nice=rule.nice())
    for hour in jobs["hour"].unique().sort()[2::6]:
        controller.refresh(int(hour.timestamp()))
        scored = jobs.filter(hour=hour).to_dicts()
        sent = [
            {
                "user_name": job["user"],
                "name": job["name"] or "",
                "time_limit": job["limit_s"] // 60,
                "min_cpus": job["cpus"],
            }
            | {"tres_per_job": f"gres/gpu:{job['gpus']}"}
            for job in scored
        ]
        deployed = [job.get("nice", 0) for job in controller.submit(*sent)]
        assert deployed == [job["nice"] for job in scored] and controller.log == ""


def test_every_way_of_asking_for_gpus_counts_the_same(controller):
    controller.learn(history(0), SubmitRule(head_start=10_000, large_s=20_000.0))
    ways = [
        {"tres_per_node": "gres:gpu:4"},
        {"tres_per_node": "gres/gpu:a100:2,gres/shard:1", "min_nodes": 2},
        {"tres_per_node": "gres/gpumem:9", "tres_per_job": "gres/gpu=4"},
        {"tres_per_node": "", "tres_per_task": "cpu=1,gres/gpu:1g.10gb", "num_tasks": 4},
        {"tres_per_node": "gres/gpu", "cpus_per_task": 4, "ntasks_per_node": 4},
    ]
    assert [controller.changes(**way) for way in ways] == [{"nice": -int(10_000 * (1 - 0.45**0.5))}] * len(ways)


def test_it_starts_by_only_logging(controller):
    controller.learn(history(0), mode="log")
    assert controller.changes(user_name="o'brien %s") == {} and "log only: user o%27brien%20%25s" in controller.log


def test_a_users_own_choices_and_the_sites_verdict_stand(controller):
    assert set(controller.changes()) == {"nice"} and controller.changes(nice=2**31 + 5) == {}
    assert controller.submit(JOB | {"name": "banned"}) == [{"result": -1}]


def test_a_table_that_allowed_soft_limits_still_serves_and_sets_no_time(controller):
    controller.table.write_text(controller.table.read_text().replace("\t0\t", "\t1\t", 1))
    assert set(controller.changes()) == {"nice"}


def test_only_the_partitions_that_were_replayed_are_touched(controller):
    controller.learn(history(0), partitions=("gpu",))
    assert controller.changes() and controller.changes(partition="gpu")
    assert controller.changes(partition="open") == controller.changes(partition="gpu,open") == {}


def test_long_one_node_jobs_stay_off_the_short_pool(controller):
    controller.learn(history(0), SubmitRule(short_nodes=("n4",), short_s=HOUR, node_cpus=16))
    assert controller.changes() == controller.changes(time_limit=4294967294) == {"exc_nodes": "n4"}
    tied = ({"req_nodes": "n4"}, {"exc_nodes": "n1"}, {"het_job_offset": 0}, {"tres_per_node": "gres/nvme:1"})
    for job in ({"time_limit": 60}, {"min_nodes": 2}, {"min_cpus": 17}, {"pn_min_tmp_disk": 9}, *tied):
        assert controller.changes(**job) == {}


def test_the_short_pool_follows_the_nodes_that_slurm_has_now(controller):
    (controller.folder / "slurm.conf").write_text("NodeName=r[1-2]n[08-11] CPUs=16 Gres=gpu:4\n")
    controller.learn(history(0), SubmitRule(short_nodes=("r2n09", "r2n10"), short_s=HOUR))
    lists = {
        "r[1-2]n[08-11]": "r2n09,r2n10",
        "c1,r1n[08,10-11],r2n10,s2n09": "r2n10",
        "r[1-2]n[8-11]": "r2n10",
        "r1n[08-11]": None,
        "r2n[09-10],new[1-9]": None,
    }
    for nodes, kept in lists.items():
        controller.partitions["gpu"]["nodes"] = nodes
        assert controller.changes().get("exc_nodes") == kept and controller.log == ""


DAMAGE = {
    "empty": lambda text: "",
    "cut": lambda text: text[: len(text) // 2],
    "a row lost": lambda text: text.replace(text.split("\n")[3] + "\n", ""),
    "a number spoilt": lambda text: text.replace("\t1.0000\n", "\tnan\n", 1),
    "a digit changed": lambda text: text.replace(".0000\t1.0000\n", "1.0000\t1.0000\n", 1),
    "code": lambda text: "os.exit(3)\n" + text,
    "binary": lambda text: "\0\1\2" * 1000,
    "newer": lambda text: text.replace("fallow-table\t1", "fallow-table\t2"),
}


def test_without_a_sound_table_or_module_jobs_pass_untouched(controller):
    whole = controller.table.read_text()
    for damage in DAMAGE.values():
        controller.table.write_text(damage(whole))
        assert controller.changes() == {} and "missing, damaged" in controller.log
    controller.refresh(age_s=8 * 24 * HOUR)
    assert controller.changes() == {}
    controller.table.unlink()
    assert controller.changes() == {}
    controller.refresh()
    assert controller.changes(min_cpus="many") == {} and "left a job as it is" in controller.log
    for text in ("", "not lua ("):
        (controller.folder / "fallow.lua").write_text(text)
        assert controller.changes() == {}


def test_predict_writes_the_table_or_leaves_the_old_one(tmp_path):
    out, log = tmp_path / "table", write_sacct(tmp_path / "log", history(0))
    result = run_json("predict", log, "--out", out)
    lines = out.read_text().splitlines()
    assert lines[-1] == f"end\t{result['rows']}" and len(lines) == result["rows"] + 2 and out.read_text().isascii()
    assert lines[0].split("\t")[3] == "0" and "predictions are that old" in result["warnings"][0]
    running = write_sacct(tmp_path / "running", [sacct_row(1, State="RUNNING", End="Unknown")])
    assert "no job has ended" in refusal("predict", running, "--out", out) and out.read_text().splitlines() == lines
    assert "is an input" in refusal("predict", log, "--out", log)
    (tmp_path / "slurm.conf").write_text(NODES)
    assert "not a run-time table" in refusal("predict", log, "--out", tmp_path / "slurm.conf")
