"""sacct's output in every form, on captures from real Slurm and on small written cases."""

import json

import polars as pl
import pytest
from helpers.support import CAPTURES, T0, refusal, run, run_json, sacct_row, write_sacct
from hypothesis import given
from hypothesis import strategies as st

import fallow
from fallow.slurm.ids import array_tasks_from_mask, count_array_tasks
from fallow.slurm.tres import parse_tres

VERSIONS = ("slurm-22.05", "slurm-24.11")
CORE = [
    "job_id",
    "job_id_raw",
    "user",
    "account",
    "partition",
    "state",
    "submit",
    "eligible",
    "start",
    "end",
    "time_limit_s",
]
SIZES = ["name", "nodes", "cpus", "mem_mib", "gpus", "gpu_type", "shards", "node_list"]


def read(path, **reading):
    return fallow.read_jobs(path, reading=fallow.ReadOptions(**reading), on_notice=lambda _: None)


def named(jobs, name):
    return jobs.filter(pl.col("name") == name).to_dicts()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "form", ["sacct-P.txt", "sacct-P-X.txt", "sacct-P-X-noE.txt", "sacct-P-ALL.txt", "sacct-epoch-us.txt"]
)
def test_every_text_form_agrees_with_the_json(version, form):
    expected = read(CAPTURES / version / "sacct.json")
    assert expected.height == 34
    assert read(CAPTURES / version / form).select(CORE + SIZES).rows() == expected.select(CORE + SIZES).rows()


@pytest.mark.parametrize("version", VERSIONS)
def test_awkward_jobs_have_the_right_values(version):
    jobs = read(CAPTURES / version / "sacct-P.txt")
    assert {"a|b|c", "line1\nline2", "训练-é-🚀"} <= set(jobs["name"])
    assert [job["state"] for job in named(jobs, "requeue")] == ["REQUEUED", "COMPLETED"]
    assert named(jobs, "cancel-running")[0]["state"] == "CANCELLED"
    (typed,), (untyped,), (multi,) = (named(jobs, name) for name in ("typed", "untyped", "multinode"))
    assert (typed["gpus"], typed["cpus"], typed["mem_mib"], typed["required_gpu_type"]) == (2, 4, 16384, "a100")
    assert untyped["gpus"] == 1 and untyped["gpu_type"] and untyped["required_gpu_type"] is None
    assert (multi["gpus"], multi["nodes"], multi["gpu_type"]) == (2, 2, "a100,v100")
    assert [(job["gpus"], job["shards"]) for job in named(jobs, "shard-a")] == [(0, 2)]
    (waiting,), (dependent,), (suspended,) = (named(jobs, name) for name in ("pending-big", "dep-ok", "suspended"))
    assert (waiting["gpus"], waiting["start"], waiting["run_s"], waiting["wait_s"], waiting["node_list"]) == (
        4,
        *[None] * 4,
    )
    assert dependent["wait_s"] <= 2 < (dependent["start"] - dependent["submit"]).total_seconds()
    assert suspended["run_s"] + suspended["suspended_s"] == (suspended["end"] - suspended["start"]).total_seconds()
    assert suspended["suspended_s"] > 0


@pytest.mark.parametrize("version", VERSIONS)
def test_fixed_width_output_gives_what_is_not_cut(version):
    path = CAPTURES / version / "sacct-fixed.txt"
    jobs = read(path)
    assert jobs.select(CORE).rows() == read(CAPTURES / version / "sacct.json").select(CORE).rows()
    assert jobs["gpus"].null_count() == 34 and "line1\nlin+" in jobs["name"]
    assert "sacct cut values" in run("jobs", path).stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_default_output_is_listed_and_says_what_is_missing(version):
    path = CAPTURES / version / "sacct-default.txt"
    assert read(path)["state"].value_counts().filter(pl.col("state") == "CANCELLED")["count"].item() == 1
    assert read(path).height == read(CAPTURES / version / "sacct-P-X-nodup.txt").height == 33
    assert "sacct -a -D" in refusal("simulate", path)


def test_held_jobs_and_waiting_arrays():
    jobs = read(CAPTURES / "slurm-22.05/sacct-P-j-ineligible.txt")
    assert jobs.select("job_id", "state", "time_limit_s", "pending_tasks").rows() == [
        ("10", "PENDING", None, None),
        ("12", "PENDING", 3600, None),
        ("14", "CANCELLED", 3600, None),
        ("36_[1-100:3%2]", "PENDING", None, 34),
    ]
    assert jobs["start"].null_count() == jobs["eligible"].null_count() == jobs["run_s"].null_count() == 4


@pytest.mark.parametrize(
    ("form", "header_lines"), [("sacct-P.txt", 1), ("sacct-epoch-us.txt", 1), ("sacct-fixed.txt", 2)]
)
def test_no_header_with_columns(form, header_lines, tmp_path):
    original = CAPTURES / "slurm-24.11" / form
    columns = (CAPTURES / "slurm-24.11/sacct-P.txt").read_text().split("\n")[0].split("|")
    (tmp_path / "log").write_bytes(original.read_bytes().split(b"\n", header_lines)[-1])
    assert read(tmp_path / "log", columns=tuple(columns)).equals(read(original))
    assert "--columns" in refusal("jobs", tmp_path / "log")
    assert "3 columns" in refusal("jobs", tmp_path / "log", "--columns", "JobID,User,State")


NAMES = st.text(st.sampled_from(list("ab |,;\t\n#\"'=<é0")), min_size=1, max_size=8).map(lambda text: f"n{text}n")


@given(
    names=st.lists(NAMES, min_size=3, max_size=6),
    delimiter=st.sampled_from(["|", "|#", "\x1f", "@@", "¦", "XYZ"]),
    order=st.permutations(list(sacct_row(1))),
    trailing=st.booleans(),
)
def test_any_delimiter_order_and_name(tmp_path_factory, names, delimiter, order, trailing):
    # A blank line inside a name cannot be told from a blank row.
    names = ["\n".join(line for line in name.split("\n") if line.strip()) for name in names]
    rows = [sacct_row(number, submit=number, gpus=number, JobName=name) for number, name in enumerate(names, 1)]
    lines = [order, *([str(row[column]) for column in order] for row in rows)]
    path = tmp_path_factory.mktemp("log") / "log"
    path.write_text("".join(delimiter.join(cells) + delimiter * trailing + "\n" for cells in lines))
    jobs = read(path)
    assert jobs.select("job_id", "gpus", "user", "run_s").rows() == [
        (str(r["JobID"]), r["JobID"], "u1", 3600) for r in rows
    ]
    if not any("\n" in name for name in names) or 0 < order.index("JobName") < len(order) - 1:
        assert jobs["name"].to_list() == names


def test_a_comma_as_delimiter_leaves_resource_lists_whole(tmp_path):
    original = CAPTURES / "slurm-24.11/sacct-epoch-us.txt"
    (tmp_path / "log").write_bytes(original.read_bytes().replace(b"\x1f", b","))
    assert read(tmp_path / "log").equals(read(original))


def test_bytes_that_are_not_utf8_are_kept(tmp_path):
    path = write_sacct(tmp_path / "log", [sacct_row(1, JobName="cafX")])
    path.write_bytes(path.read_bytes().replace(b"X", b"\xe9"))
    assert read(path)["name"].to_list() == ["caf\\xe9"]


def test_blocks_and_mapped_files_change_nothing(monkeypatch):
    path = CAPTURES / "slurm-24.11/sacct-P.txt"
    expected = read(path)
    monkeypatch.setattr("fallow.formats.text.files._MAPPED_FROM_BYTES", 1)
    monkeypatch.setattr("fallow.formats.text.delimited.BLOCK_BYTES", 1)
    for form in ("sacct-P.txt", "sacct-epoch-us.txt"):
        assert read(path.with_name(form)).select(CORE + SIZES).equals(expected.select(CORE + SIZES))
    assert read(path.with_name("sacct.json")).height == read(path.with_name("sacct-fixed.txt")).height == 34


@pytest.mark.parametrize(
    ("tres", "gpus", "mig", "shards", "gpu_type"),
    [
        ("gres/gpu=2,gres/gpu:a100=2", 2, 0, 0, "a100"),
        ("gres/gpu:a100=2,gres/gpu:v100-sxm2=1", 3, 0, 0, "a100,v100-sxm2"),
        ("gres/gpumem=40G,gres/gpuutil=97", 0, 0, 0, None),
        ("gres/gpu=2,gres/gpu:nvidia_h100_nvl_1g.12gb=2", 0, 2, 0, "nvidia_h100_nvl_1g.12gb"),
        ("gres/shard=3,gres/shard:v100=3", 0, 0, 3, None),
        ("energy=-2,gres/gpu=1K", 1024, 0, 0, None),
    ],
)
def test_gpus_are_counted_once(tres, gpus, mig, shards, gpu_type):
    found = parse_tres(f"cpu=1,{tres}")
    assert (found.gpus, found.mig_slices, found.shards, found.gpu_type) == (gpus, mig, shards, gpu_type)


def test_old_versions(tmp_path):
    (tmp_path / "log").write_text(
        "JobID|State|Submit|Start|End|NNodes|NCPUS|ReqMem|AllocGRES|Timelimit|NodeList\n"
        f"1|COMPLETED|{T0}|{T0}|{T0 + 9}|2|8|4Gc|gpu:tesla:4|UNLIMITED|n[1-2]\n"
        f"2|COMPLETED|{T0}|{T0}|{T0 + 9}|2|8|64Gn||1-02:03:04|n[1-2]\n"
        f"3|CANCELLED by 7|{T0}|{T0 + 5}|{T0 + 5}|1.50K|1|0n||30:00|None assigned\n"
    )
    assert read(tmp_path / "log").select("gpus", "mem_mib", "nodes", "time_limit_s", "run_s", "wait_s").rows() == [
        (4, 32768, 2, None, 9, 0),
        (0, 131072, 2, 93784, 9, 0),
        (0, None, 1536, 1800, None, None),
    ]


def test_ids_that_wrap_and_other_clusters_are_other_runs(tmp_path):
    rows = [
        sacct_row(1, submit=submit, Cluster=cluster) for submit, cluster in ((0, "a"), (9, "a"), (0, "b"), (0, "a"))
    ]
    assert read(write_sacct(tmp_path / "log", rows)).height == 3


def test_untracked_gpus_are_unknown_not_zero(tmp_path):
    path = write_sacct(tmp_path / "log", [sacct_row(1, gpus=0)])
    assert "AccountingStorageTRES" in run("jobs", path).stderr
    assert run_json("jobs", path)[0]["gpus"] is None


def test_cpu_efficiency_is_known_only_with_cpu_time(tmp_path):
    rows = [sacct_row(1, run=100, nodes=2, TotalCPU="02:30.400"), sacct_row(2, TotalCPU="00:00:00")]
    assert read(write_sacct(tmp_path / "log", rows))["cpu_efficiency_pct"].to_list() == [75.0, 0.0]
    assert read(write_sacct(tmp_path / "log", rows[1:]))["cpu_efficiency_pct"].to_list() == [None]


def test_clock_durations_convert_in_bulk_as_they_do_singly(tmp_path):
    seconds = [n**3 for n in range(1, 200)]
    clocks = [
        f"{s // 86400}-" * (s >= 86400) + f"{s // 3600 % 24:02}:" * (s >= 3600) + f"{s // 60 % 60:02}:{s % 60:02}"
        for s in seconds
    ]
    rows = [sacct_row(n, ElapsedRaw=clock + ".250" * (len(clock) == 5)) for n, clock in enumerate(clocks, 1)]
    assert read(write_sacct(tmp_path / "log", rows))["run_s"].to_list() == seconds


def test_daylight_saving_changes(tmp_path):
    (tmp_path / "log").write_text(
        "JobID|Submit|Start|End|ElapsedRaw\n"
        "1|2025-10-26T01:00:00|2025-10-26T02:30:00|2025-10-26T04:00:00|9000\n"
        "2|2025-10-26T01:00:00|2025-10-26T02:30:00|2025-10-26T04:00:00|5400\n"
        "3|2025-10-26T02:40:00|2025-10-26T02:50:00|2025-10-26T02:10:00|1200\n"
        "4|2026-03-29T01:50:00|2026-03-29T03:10:00|2026-03-29T03:20:00|600\n"
        "5|2026-03-29T02:30:00|2026-03-29T04:00:00|2026-03-29T04:10:00|600\n"
    )
    result = run("jobs", tmp_path / "log", "--timezone", "Europe/Oslo", "--format", "json")
    assert [(job["start"], job["wait_s"]) for job in json.loads(result.stdout)] == [
        ("2025-10-26T00:30:00Z", 5400),
        ("2025-10-26T01:30:00Z", 9000),
        ("2025-10-26T00:50:00Z", 600),
        ("2026-03-29T01:10:00Z", 1200),
        ("2026-03-29T02:00:00Z", 1800),
    ]
    assert "repeat in autumn" in result.stderr and "skips in spring" in result.stderr


@given(st.sets(st.integers(0, 300), min_size=1))
def test_array_masks_keep_their_count(tasks):
    assert count_array_tasks(f"1_[{array_tasks_from_mask(hex(sum(1 << task for task in tasks)))}%2]") == len(tasks)


def test_the_controllers_reply_is_read_with_a_warning(tmp_path):
    def number(value):
        return {"set": True, "infinite": False, "number": value}

    job = {
        "job_id": 7, "user_name": "u", "job_state": ["RUNNING"],
        "submit_time": number(T0), "start_time": number(T0 + 5),
        "end_time": number(T0 + 3605), "time_limit": {"set": False, "infinite": True, "number": 0},
        "tres_req_str": "cpu=1,node=1,gres/gpu=2", "tres_alloc_str": "cpu=2,node=1,gres/gpu=2",
    }  # fmt: skip
    (tmp_path / "log").write_text(json.dumps({"jobs": [job], "errors": []}))
    assert read(tmp_path / "log").select("job_id", "gpus", "wait_s", "end", "time_limit_s").rows() == [
        ("7", 2, 5, None, None)
    ]
    assert "controller's queue" in run("jobs", tmp_path / "log").stderr
