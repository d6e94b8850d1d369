"""From spool segments, written by hand, to the store's tables."""

import random
import shutil
import subprocess
import sys
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import polars as pl
import pytest
from helpers.standin.gpus import recording
from helpers.standin.segments import T0, as_bytes, header, job, ns, recorded, steady, ticks
from helpers.support import CAPTURES, ROOT, refusal, run, run_json, sacct_row, seeds, write_sacct

from fallow import FallowError, Filter, Keeping, import_history, query_store
from fallow.analysis.samples.stretches import placed
from fallow.ingest.writer import deliver
from fallow.model.samples.devices import METRICS
from fallow.model.samples.recording import SCHEMAS
from fallow.model.samples.records import Client, Clients, Holder, Holding, HostUse, Record, Trouble
from fallow.system.checksummed_records import Unframer, framed

NOW = datetime.fromtimestamp(T0, UTC)
BUSY = {"sm_active_pct": 40, "busy_pct": 100, "memory_used_mib": 9000, "power_w": 360}
DAY = 86_400
HELD = "SELECT sum(held_s), sum(cpu_s), sum(host_measured_s) FROM summaries"


class Node:
    def __init__(self, folder):
        self.spool, self.store = folder / "spool", folder / "store"
        self.spool.mkdir()
        self._count = 0

    def add(self, *records):
        self._count += 1
        (path := self.spool / f"{self._count:013}-{self._count:08x}.spool").write_bytes(as_bytes(*records))
        return path

    def deliver(self, now=NOW, **keeping):
        deliver(self.spool, self.store, "g1", Keeping(**keeping), now=now)
        return self

    def sql(self, query):
        return query_store(query, store=self.store).rows()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_usage_equals_a_plain_calculation(seed, node):
    """Random jobs that overlap, on two GPUs, with missing values, across midnight and three segments."""
    rng, first = random.Random(seed), DAY - 100
    jobs = {
        n: (rng.sample((0, 1), rng.randint(1, 2)), *sorted(rng.sample(range(first, first + 210), 2)))
        for n in range(1, 6)
    }
    expected = defaultdict(lambda: defaultdict(float))
    for start in range(first, first + 210, 70):
        times = [start + n / 10 for n in range(1, 701)]
        readings = [
            [
                {name: rng.uniform(0, 100) for name in BUSY if rng.random() > 0.1} if rng.random() > 0.05 else {}
                for _ in range(2)
            ]
            for _ in times
        ]
        holdings = [record for n, (gpus, began, ended) in jobs.items() for record in job(n, began, ended, gpus)]
        node.add(header(2, start), *holdings, ticks(times, readings))
        for moment, gpus in zip(times, readings, strict=True):
            for gpu, reading in enumerate(gpus):
                holders = [
                    n for n, (held, began, ended) in jobs.items() if gpu in held and began < moment - 0.05 < ended
                ]
                for totals in (expected[str(n)] for n in holders):
                    totals["held"] += 0.1
                    totals["hours"] += 0.1 / 3600 / len(holders)
                    totals["shared"] += 0.1 * (len(holders) > 1)
                    totals["measured"] += 0.1 * bool({"busy_pct", "sm_active_pct"} & reading.keys())
                    totals["kwh"] += reading.get("power_w", 0) * 0.1 / len(holders) / 3.6e6
                    totals["sm"] += reading.get("sm_active_pct", 0)
                    totals["sm samples"] += "sm_active_pct" in reading
    node.deliver()
    found = node.sql("SELECT job_id, gpu_hours, shared_pct, measured_pct, energy_kwh, sm_active_pct FROM usage")
    assert {row[0] for row in found} == set(expected)
    for job_id, hours, shared, measured, kwh, sm in found:
        totals = expected[job_id]
        assert hours == pytest.approx(totals["hours"]) and kwh == pytest.approx(totals["kwh"], rel=2e-3)
        assert (shared, measured) == pytest.approx(
            [100 * totals[n] / totals["held"] for n in ("shared", "measured")], abs=0.06
        )
        assert sm == pytest.approx(totals["sm"] / totals["sm samples"], abs=0.01)
    for table in ("timeline", "summaries"):
        assert node.sql(f"SELECT sum(gpu_s) FROM {table}") == [(pytest.approx(2 * 210),)]


def test_a_shared_card_is_stored_once_and_each_job_has_its_own_memory(node):
    clients = (
        Client("GPU-0", 10, 2000, "1@0", "a"),
        Client("GPU-0", 11, 1000, "1@0", "a"),
        Client("GPU-0", 12, 6000, "2@0", "b"),
    )
    use = HostUse("1@0", ns(0), ns(10), 25, 700)
    node.add(header(), *job(1, 0), *job(2, 0), Clients(ns(4), clients), use, *steady(0, 10, BUSY))
    assert node.deliver().sql("SELECT job_ids_raw, holders, count(*) FROM samples GROUP BY 1, 2") == [("1,2", 2, 100)]
    found = node.sql(
        "SELECT job_id, shared_pct, sm_active_pct, memory_peak_mib, energy_kwh, cpu_time_s FROM usage ORDER BY 1"
    )
    assert found == [("1", 100, 40, 3000, 0.0005, 25), ("2", 100, 40, 6000, 0.0005, None)]
    assert node.sql("SELECT pid, job_id, memory_peak_mib FROM processes ORDER BY 1")[2] == (12, "2", 6000)
    assert node.sql("SELECT cpu_cores, host_memory_mib FROM host_samples") == [(2.5, 700)]


def test_work_outside_slurm_and_free_time_are_nobodys_job(node):
    outside = Holder("user 7", "outside", user="bob"), Holding("GPU-0", "user 7", "process", ns(2), ns(5))
    node.add(header(), *outside, *steady(0, 10, BUSY))
    assert node.deliver().sql("SELECT holder, user, gpu_s FROM summaries ORDER BY 1") == [
        ("none", None, 7),
        ("outside", "bob", 3),
    ]
    assert node.sql("SELECT * FROM usage") == []


def test_a_slow_reading_that_began_under_another_job_is_dropped(node):
    slow = [ticks([second], [[BUSY | {"tensor_pct": value}]]) for second, value in ((5, 80), (10, 48), (15, 0))]
    node.add(header(slow=("tensor_pct",)), *job(1, -60, 8), *job(2, 8), *slow)
    assert node.deliver().sql("SELECT job_id, tensor_pct FROM usage") == [("1", 80), ("2", 0)]


def test_missing_time_is_a_gap_with_its_reason_and_never_idle(node):
    node.add(
        header(),
        *job(1, 0),
        *steady(0, 3, BUSY),
        Trouble(ns(8), "a call hung"),
        *steady(9, 12, BUSY),
        *steady(12, 14, {}),
    )
    gaps = [
        (start - NOW, end - NOW, why) for start, end, why in node.deliver().sql("SELECT start, end, reason FROM gaps")
    ]
    assert [(a.seconds, b.seconds, why) for a, b, why in gaps] == [
        (3, 9, "a call hung"),
        (12, 14, "the GPU gave no reading"),
    ]
    assert node.sql("SELECT measured_pct, idle_pct, sm_active_pct FROM usage") == [(42.9, 0, 40)]


def test_time_without_a_monitor_is_held_and_not_measured(node, tmp_path):
    node.add(header(), *job(1, 0), *steady(0, 4, BUSY))
    node.add(header(start=10), *job(1, 0, 14), *steady(10, 20, BUSY))
    query = "SELECT round(gpu_hours * 3600), measured_pct FROM usage"
    assert node.deliver().sql(query) == [(14, 57.1)]
    # Slurm knows of a second node, which has no monitor.
    run(
        "import",
        write_sacct(tmp_path / "jobs.txt", [sacct_row(1, run=14, gpus=2, nodes=2, User="ann")]),
        "--store",
        node.store,
    )
    assert node.sql(query) == [(28, 28.6)]


def test_an_import_fills_what_the_monitor_lacks_and_leaves_it_what_is_yet_to_come(node, tmp_path):
    node.add(header(), *job(1, 0), *steady(0, 10, BUSY))
    node.add(header(start=40), *job(1, 0), *steady(40, 50, BUSY))
    rows = "".join(f"2026/01/01 00:00:{second:02}.000, GPU-0, 0 %\n" for second in range(1, 60))
    (tmp_path / "log").write_text(f"timestamp, uuid, utilization.gpu [%]\n{rows}")
    result = run_json("import", tmp_path / "log", "--store", node.deliver().store, "--node=g1.example.org", "--job=1")
    assert result["samples_new"] == 30 and "9 samples of times that a monitor has yet to deliver" in result["notes"][-1]
    node.add(header(start=50), *job(1, 0), *steady(50, 60, BUSY))
    found = node.deliver().sql("SELECT sources, round(gpu_hours * 3600), measured_pct, busy_pct FROM usage")
    assert found == [("monitor,nvidia-smi", 60, 100, 50)] and node.sql("SELECT sum(gpu_s) FROM timeline") == [(60,)]


def test_sql_shows_milliseconds_and_knows_the_time(node):
    node.add(header(), *steady(0, 1, BUSY))
    query = "SELECT time, 'now()' AS text FROM samples WHERE time < now() - interval '1 hour' LIMIT 1"
    assert run_json("sql", query, "--store", node.deliver().store) == [
        {"time": "2026-01-01T00:00:00.100Z", "text": "now()"}
    ]


def test_runs_are_told_apart_and_named_by_slurms_record(node, tmp_path):
    runs = (*job(7, 0, 10), *job(7, 100, 110, restart=1), *job(8, 200, 210))
    node.add(header(), *runs, *steady(0, 210, BUSY))
    node.add(header(start=90 * DAY), *job(8, 90 * DAY), *steady(90 * DAY, 90 * DAY + 5, BUSY))
    query = "SELECT job_id, restart, user, round(gpu_hours * 3600) FROM usage"
    assert node.deliver().sql(query) == [
        ("7", 0, "ann", 10),
        ("7", 1, "ann", 10),
        ("8", 0, "ann", 10),
        ("8", 0, "ann", 5),
    ]
    rows = [sacct_row("6_1", submit, run=10, JobIDRaw=7, User="1001") for submit in (0, 100)]
    run("import", write_sacct(tmp_path / "jobs.txt", rows), "--store", node.store)
    assert node.sql(query)[:3] == [("6_1", 0, "1001", 10), ("6_1", 1, "1001", 10), ("8", 0, "ann", 10)]


def test_stored_samples_are_within_half_a_percent(node):
    rows = [recorded(row) for row in recording()]
    node.add(header(), ticks([n / 10 for n in range(1, len(rows) + 1)], [[row] for row in rows]))
    for stored, row in zip(node.deliver().sql(f"SELECT {', '.join(METRICS)} FROM samples"), rows, strict=True):
        for name, value in zip(METRICS, stored, strict=True):
            assert value == (
                pytest.approx(row[name], abs=0.2501 if "pct" in name else 0.501, rel=0.005 * ("pct" not in name))
                if name in row
                else None
            )


@pytest.mark.parametrize("seed", seeds(30, 1000))
def test_damage_costs_only_the_frames_that_it_hits(seed):
    rng, records = random.Random(seed), [header(), *steady(0, 8, BUSY)]
    data = bytearray(as_bytes(*records))
    cut, hit = rng.randrange(len(data) + 1), rng.randrange(len(data))
    data[hit] ^= rng.randrange(1, 256)
    ends = [sum(len(framed(record)) for record in records[: n + 1]) for n in range(len(records))]
    sound = [r for r, end in zip(records, ends, strict=True) if end <= cut and not end - len(framed(r)) <= hit < end]
    unframer, size = Unframer(Record), rng.randrange(1, 900)
    found = [record for at in range(0, cut, size) for record in unframer.feed(bytes(data[:cut][at : at + size]))]
    assert found + unframer.feed(b"", last=True) == sound


def test_damaged_files_are_put_aside_and_the_rest_goes_on(node, caplog):
    node.add(header(), *steady(0, 2, BUSY))
    (timeline,) = node.deliver().store.glob("nodes/g1/timeline/*")
    timeline.write_bytes(b"PAR1 rubbish")
    node.add(*steady(2, 4, BUSY))
    node.add(header(start=2), Clients(ns(3), (Client("GPU-0", 2**63, 1),)), *steady(2, 4, BUSY))
    node.add(header(start=4), *steady(4, 6, BUSY))
    assert node.deliver().sql("SELECT count(*) FROM samples") == [(40,)]
    assert len(list(node.spool.glob("*.damaged"))) == 2 and len(list(timeline.parent.glob("*.damaged-*"))) == 1
    assert "lost its header" in caplog.text and "is damaged" in caplog.text


def test_raw_samples_expire_by_age_and_by_size_but_summaries_stay(node):
    for day in range(4):
        node.add(header(start=day * DAY), *job(day + 1, day * DAY), *steady(day * DAY, day * DAY + 5, BUSY))
    assert node.deliver().sql("SELECT count(*) FROM samples") == [(200,)]
    later = NOW + timedelta(days=3, seconds=10)
    assert node.deliver(later, raw_s=2 * DAY + 60).sql("SELECT DISTINCT job_ids_raw FROM samples ORDER BY 1") == [
        ("2",),
        ("3",),
        ("4",),
    ]
    size = max(path.stat().st_size for path in node.store.glob("nodes/g1/samples/*/*"))
    assert node.deliver(later, raw_mib=1.5 * size / 2**20).sql("SELECT DISTINCT job_ids_raw FROM samples") == [("4",)]
    assert len(node.sql("SELECT * FROM usage")) == len(node.sql("SELECT * FROM timeline")) == 4
    assert len(list(node.store.glob("nodes/g1/samples/*"))) == 1


def test_an_unmounted_store_is_not_made_again(node, tmp_path):
    node.deliver()
    node.store.rename(tmp_path / "mounted")
    segment = node.add(header(), *steady(0, 2, BUSY))
    with pytest.raises(FallowError, match="Is its file system mounted"):
        node.deliver()
    assert segment.exists() and not node.store.exists()


def test_a_store_and_a_recording_of_format_1_open(tmp_path):
    store = CAPTURES / "format-1/measured"
    assert query_store("SELECT job_id, sm_active_pct, shared_pct FROM usage", store=store).rows() == [
        ("1", 40, 50),
        ("2", 40, 100),
    ]
    assert query_store("SELECT count(*) FROM samples", store=store).item() == 100
    shutil.copytree(store, tmp_path / "store")
    beside, alone = (
        run_json("import", CAPTURES / "format-1/watch.fallow", "--store", tmp_path / name) for name in ("store", "new")
    )
    assert (alone["samples_new"], beside["samples_new"]) == (20, 0) and "another node's name" in beside["notes"][0]


def test_a_store_of_format_1_with_checksums_opens_whole():
    store = CAPTURES / "format-1/checksummed"
    assert query_store("SELECT count(*) FROM jobs", store=store, on_notice=pytest.fail).item() == 3
    assert query_store("SELECT count(*) FROM samples", store=store, on_notice=pytest.fail).item() == 20
    assert query_store(HELD, store=store, on_notice=pytest.fail).rows() == [(2, 2, 4)]


@pytest.mark.parametrize("cuts", [["until", None], ["since", None], ["until", "since"]])
def test_a_recording_that_comes_in_parts_is_stored_once(cuts, tmp_path):
    path = CAPTURES / "format-1/watch.fallow"
    import_history(path, store=tmp_path / "whole")
    middle = query_store("SELECT min(start) FROM summaries", store=tmp_path / "whole").item() + timedelta(seconds=1)
    added = [import_history(path, store=tmp_path / "parts", where=cut and Filter(**{cut: middle})) for cut in cuts]
    assert [result.samples_new for result in added] == [10, 10]
    for query in (HELD, "SELECT count(*) FROM host_samples", "SELECT count(*) FROM processes"):
        assert (
            query_store(query, store=tmp_path / "parts").rows() == query_store(query, store=tmp_path / "whole").rows()
        )


def test_a_first_delivery_leaves_out_what_was_imported_of_it(node):
    segment = node.add(header(), *steady(0, 10, BUSY))
    import_history(segment, store=node.store, where=Filter(until=NOW + timedelta(seconds=4)))
    assert node.deliver().sql("SELECT sum(measured_s) FROM summaries") == [(10,)]
    assert node.sql("SELECT count(*) FROM samples") == [(100,)]


def test_time_that_comes_again_after_the_clock_was_set_back_is_kept(node):
    for _ in range(2):
        node.add(header(), *steady(0, 10, BUSY))
        node.deliver()
    assert node.sql("SELECT count(*) FROM samples") == [(200,)]


def test_every_column_is_documented(node):
    text = (ROOT / "docs/formats.md").read_text()
    for table in ("jobs", "usage", "summaries", "samples", "host_samples", "processes", "gaps", "periods"):
        columns = query_store(f"SELECT * FROM {table}", store=node.deliver().store).columns
        assert [name for name in columns if f"`{name}`" not in text] == []
    assert "timeline" in refusal("sql", "SELECT * FROM nothing", "--store", node.store)


@pytest.mark.parametrize("seed", seeds(20, 500))
def test_rows_are_placed_as_a_plain_search_would(seed):
    draw = random.Random(seed)
    edges = {gpu: sorted(draw.sample(range(50), 6)) for gpu in draw.sample("abcd", draw.randint(0, 4))}
    pieces = [(gpu, *span) for gpu in edges for span in pairwise(edges[gpu]) if draw.random() < 0.7]
    rows = draw.sample([(gpu, time) for gpu in "cab" for time in range(50)], draw.choice([0, 3, 100]))
    rows = rows if seed % 2 else sorted(rows, key=lambda row: (row[0] != "c", row[0], row[1] * (seed % 4)))
    found = placed(
        pl.DataFrame(rows, {"gpu_uuid": pl.String, "time": pl.Int64}, orient="row"),
        pl.col("time"),
        pl.DataFrame(pieces, SCHEMAS["spans"], orient="row").with_row_index().reverse(),
    )
    assert found.rows() == sorted(
        (*row, nth)
        for row in rows
        for nth, (gpu, start, end) in enumerate(pieces)
        if gpu == row[0] and start <= row[1] < end
    )


def test_periods_have_their_jobs_start(node):
    node.add(header(), *job(1, 0, 5), *steady(0, 9, BUSY))
    (path,) = node.deliver().store.glob("nodes/g1/periods/*")
    assert pl.read_parquet(path)["job_start"].to_list() == [NOW]


def test_a_delivery_that_ends_no_job_does_not_load_numpy(node):
    node.add(header(1, 0), *job(1, 0), *steady(0, 60, BUSY))
    command = [sys.executable, "-X", "importtime", "-m", "fallow.ingest.writer", node.spool, node.store, "g1", "{}"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "polars" in loaded and "numpy" not in loaded
    assert node.sql(HELD)[0][0] == 60
