"""Reading part of a store gives the same answers as reading all of it, and decodes only the months it needs."""

from datetime import UTC, datetime

import polars as pl
import pytest
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, T0, jobstats, refusal, run, run_json, sacct_row, write_sacct

from fallow.ingest.clusters import needed_to_find_cluster
from fallow.model.jobs.table import SCHEMA, in_period, owned_by
from fallow.model.options import Filter
from fallow.store import parquet
from fallow.store.history import read_store

DAY, MONTH = 24 * HOUR, 31 * 24 * HOUR
IN_APRIL = 3 * MONTH + 10 * DAY


def row(number, submit, **changes):
    blank = {"NodeList": "g1", "AdminComment": "", "TRESUsageInTot": ""}
    return sacct_row(number, submit, **blank | changes)


@pytest.fixture
def store(tmp_path):
    """Jobs 1 to 6 are in the first six months of the year. April's others have findings that depend on further jobs."""
    small = {"AllocTRES": "cpu=1,gres/gpu:small=1,gres/gpu=1,node=1", "AdminComment": jobstats([90], 1000)}
    large = {"model": "Large", "memory_total_mib": 140_000}
    rows = [
        row(1, 0, State="TIMEOUT", **small),
        *(row(month + 1, month * MONTH + 10 * DAY, User=f"u{month}") for month in range(1, 6)),
        row(10, IN_APRIL, AllocTRES="cpu=8,gres/gpu=1,node=1", NodeList="node1"),
        row(11, 2 * MONTH, wait=MONTH + 9 * DAY, run=DAY + HOUR // 2, gpus=2, NodeList="node1"),
        row(12, IN_APRIL, State="FAILED", TimelimitRaw=60),
        row(13, IN_APRIL, run=60),
        row("14_1", IN_APRIL),
        row("14_2", IN_APRIL),
    ]
    cluster = "--nodes", 1, "--gpus-per-node", 4, "--cpus-per-node", 8
    run("import", write_sacct(tmp_path / "log", rows), "--store", tmp_path / "store", *cluster)
    return fill(tmp_path / "store", recording(13, IN_APRIL, 60, [gpu(10, busy=20)], card=large))


@pytest.fixture
def decoded_months(monkeypatch):
    """The months of all rows that have been decoded with every column."""
    months = set()

    def noting(function):
        def noted(*arguments, **options):
            frame = function(*arguments, **options)
            if isinstance(frame, pl.DataFrame) and set(SCHEMA) <= set(frame.columns):
                months.update(frame.get_column("submit").dt.month())
            return frame

        return noted

    monkeypatch.setattr(pl.LazyFrame, "collect", noting(pl.LazyFrame.collect))
    monkeypatch.setattr(pl, "read_parquet", noting(pl.read_parquet))
    return months


def test_one_job_decodes_only_the_months_that_it_needs(store, decoded_months, monkeypatch):
    monkeypatch.setattr("fallow.ingest.clusters.installed", lambda _: False)
    assert run_json("job", 5, store)["job"]["user"] == "u4"
    # January has the examples of a time-out and of a type of GPU.
    assert decoded_months == {1, 5}
    read_store(store)
    assert decoded_months == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize(
    ("where", "ids", "months"),
    [
        (Filter(since=datetime(2026, 5, 1, tzinfo=UTC)), ["5", "6"], {5, 6}),
        (Filter(*(datetime.fromtimestamp(T0 + day * DAY, UTC) for day in (95, 96))), ["11"], {3}),
        (Filter(users="u2"), ["3"], {3}),
        (Filter(partitions="other"), [], set()),
    ],
)
def test_a_filter_decodes_only_months_with_its_jobs(where, ids, months, store, decoded_months):
    assert read_store(store, in_period(where) & owned_by(where)).jobs["job_id"].to_list() == ids
    assert decoded_months == months


def test_a_job_is_judged_as_if_the_whole_store_had_been_read(store, monkeypatch):
    def answers():
        return {job: run_json("job", job, store) for job in (10, 12, 13, "14_2")}, [
            refusal("job", job, store) for job in (14, 99)
        ]

    studies, refusals = answers()
    rules = {job: {found["rule"]: found for found in study["findings"]} for job, study in studies.items()}
    assert "On average, 2 stood free" in rules[10]["strands_gpus"]["evidence"]
    assert "timed_out" not in rules[12] and "smaller_card" in rules[13]
    monkeypatch.setattr("fallow.api.job._needed_for", lambda _: None)
    assert answers() == (studies, refusals)


def test_the_newest_node_lists_stay_the_newest(monkeypatch):
    monkeypatch.setattr("fallow.ingest.clusters.installed", lambda _: True)
    jobs = pl.DataFrame({"node_list": [f"n{number % 500}" for number in range(2000)]}).with_row_index()
    part = jobs.filter(needed_to_find_cluster(pl.col("index").is_between(1000, 1100)))
    newest = [table["node_list"].unique(maintain_order=True).tail(200).to_list() for table in (part, jobs)]
    assert newest[0] == newest[1] and part.height < 500


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_damaged_month_is_named_and_skipped(has_checksum, store):
    path = store / "jobs/2026-02.parquet"
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content if has_checksum else b"PAR1 cut short PAR1")
    assert parquet.is_sound(path) is False
    assert "2026-02.parquet" in run("job", 5, store, "--format", "json").output
    assert "damaged" in refusal("job", 2, store)
