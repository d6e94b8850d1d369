"""The index gives the figures of the commands, however it is cut into parts, and is remade only where it must be."""

import random
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from helpers.portal import ANN, BEGAN, small_store
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, HOUR, T0, sacct_row, seeds, write_sacct
from polars.testing import assert_frame_equal, assert_series_equal

from fallow import FallowError, Filter, import_history, read_jobs, summarise_usage
from fallow.api.demo import save_live_demo
from fallow.config import Thresholds
from fallow.model.jobs.history import History
from fallow.model.jobs.table import SCHEMA, in_period, owned_by
from fallow.portal import indexer, usage
from fallow.portal.catalogue import Catalogue
from fallow.portal.index import building
from fallow.portal.index.outline import read_outlines
from fallow.portal.indexer import Indexer
from fallow.portal.listing import COLUMNS, Search, first_in_order
from fallow.portal.recent import Recent
from fallow.present.slurm import QueuedJob

c = pl.col


def catalogues(store, cache, part_jobs=building.PART_JOBS, recent=None):
    cache.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "PART_JOBS", part_jobs)
        indexes = building.update_index(read_outlines(store, cache / "months"), recent or {}, cache, Thresholds())
    return {name: Catalogue.of(index, (), index.outline.covers) for name, index in indexes.items()}


def everything(catalogue):
    return catalogue.whole(catalogue.rows_of(pl.lit(True))).table()


def in_order(jobs):
    return jobs.sort("job_id", "submit", "start")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    now = save_live_demo(folder / "store", now=datetime(2026, 6, 11, 14, tzinfo=UTC)).now
    (catalogue,) = catalogues(folder / "store", folder / "cache", 1500).values()
    return folder / "store", catalogue, read_jobs(folder / "store"), now.replace(hour=0, minute=0, second=0)


def test_every_job_has_the_figures_of_fallow_jobs(demo):
    _, catalogue, jobs, _ = demo
    assert len(catalogue.parts) > 4 and jobs["findings"].str.contains("strands_gpus").any()
    assert_frame_equal(in_order(everything(catalogue)), in_order(jobs))


@pytest.mark.parametrize(("by", "days"), [("user", (3, 0)), ("gpu_type", (6, 4)), ("account", (2, None))])
def test_usage_over_whole_days_is_that_of_fallow_usage(demo, by, days):
    store, catalogue, _, midnight = demo
    where = Filter(*(None if back is None else midnight - timedelta(back) for back in days))
    ours, theirs = (
        usage.usage_of(catalogue, catalogue.days, by, where, ()).rows,
        summarise_usage(store, by=by, where=where).rows,
    )
    names = (
        theirs.columns
        if where.until
        else [name for name in theirs.columns if "previous" not in name and "change" not in name]
    )
    assert_frame_equal(
        ours.select(names).sort("name"), theirs.select(names).sort("name"), check_dtypes=False, rel_tol=1e-3
    )
    assert bool(ours["gpu_hours_change_pct"].count()) == bool(where.until) and ours["billing_su"].sum() > 0


def test_a_findings_count_is_the_length_of_its_list(demo):
    _, catalogue, _, midnight = demo
    where = Filter(midnight - timedelta(4), midnight - timedelta(2))
    found = usage.findings_in(catalogue, pl.lit(True), usage.span_of(catalogue, where))
    counts = [len(catalogue.rows_of(Search(where, finding=rule).condition())) for rule in found["rule"]]
    assert found["jobs"].to_list() == counts and len(counts) > 8


@pytest.mark.parametrize("seed", seeds(20, 300))
def test_pages_of_a_search_are_slices_of_the_sorted_table(demo, seed):
    _, catalogue, jobs, midnight = demo
    chance = random.Random(seed)
    since = chance.choice([None, midnight - timedelta(chance.uniform(0, 9))])
    where = Filter(since, users=chance.choice([(), ("user001",), tuple(f"user00{n}" for n in range(9))]))
    key, descending, text = chance.choice(COLUMNS[2:]), chance.random() < 0.5, chance.choice(["", "", "RAi"])
    search, count = Search(where, text, sort="-" * descending + key), chance.choice([1, 50, 3000])
    rows, total = catalogue.first_rows(pl.lit(True), search, count)
    expected = jobs.filter(in_period(where), owned_by(where), c("name").str.contains(text.lower()))
    keys = expected[key].sort(descending=descending, nulls_last=True).head(count)
    assert total == expected.height
    assert_series_equal(catalogue.listed(rows)[key], keys)
    longer, _ = catalogue.first_rows(pl.lit(True), search, 2 * count)
    assert longer.head(count).to_list() == rows.to_list()


def test_matches_that_all_lie_in_one_part_are_sorted_and_left_unchanged():
    parts = [pl.DataFrame({"gpus": gpus, "is_stale": False}) for gpus in ([3, 1, 2], [7])]
    jobs = pl.concat(parts, rechunk=False)
    assert first_in_order(jobs, c("gpus") < 7, "-gpus", 2)[0].to_list() == [0, 2]
    assert jobs["gpus"].to_list() == [3, 1, 2, 7]


@pytest.mark.parametrize("after_s", [0, 0.5])
def test_a_period_has_the_same_edges_as_in_fallow_jobs(demo, after_s):
    _, catalogue, jobs, _ = demo
    submit, end = (edge + timedelta(seconds=after_s) for edge in jobs.select("submit", "end").drop_nulls().row(500))
    for where in (Filter(since=end), Filter(until=submit)):
        assert len(catalogue.rows_of(Search(where).condition())) == jobs.filter(in_period(where)).height


def test_only_the_parts_that_new_data_touches_are_remade(tmp_path):
    store, cache = small_store(tmp_path), tmp_path / "cache"
    import_history(write_sacct(tmp_path / "old.txt", [sacct_row(n, n * HOUR) for n in range(1, 60)]), store=store)
    before = catalogues(store, cache)[""].index.parts
    assert catalogues(store, cache)[""].index.parts == before
    fill(store, recording("5550010", 10 * HOUR + 10, 600, [gpu(0)], origin=BEGAN, user=ANN))
    after = catalogues(store, cache)[""]
    assert after.index.parts[0] == before[0] and after.index.parts != before
    assert everything(after).filter(job_id="5550010")["wasted_gpu_hours"].item() == pytest.approx(1 / 6, abs=1e-3)


def test_a_damaged_month_is_named_and_the_rest_is_served(tmp_path):
    store = small_store(tmp_path)
    import_history(write_sacct(tmp_path / "old.txt", [sacct_row(n, n * HOUR) for n in range(1, 60)]), store=store)
    (store / "jobs/2026-01.parquet").write_bytes(b"PAR1 not so PAR1")
    next(store.glob("nodes/g1/summaries/*")).write_bytes(b"")
    found = catalogues(store, tmp_path / "cache")[""]
    assert found.jobs.height == 164 and len([own for own in found.notices if "damaged" in own.text]) == 2


def test_clusters_and_undated_jobs_of_an_old_store_are_kept_apart(tmp_path):
    rows = [sacct_row(n, n * HOUR, Cluster=name, User=name) for name in ("east", "west") for n in range(1, 30)]
    import_history(write_sacct(tmp_path / "both.txt", rows), store=tmp_path / "store")
    (tmp_path / "undated.txt").write_text(f"JobID|User|Cluster|Start|End\n99|east|east|{T0}|{T0 + 60}\n")
    import_history(tmp_path / "undated.txt", store=tmp_path / "store")
    found = catalogues(tmp_path / "store", tmp_path / "cache")
    assert {name: everything(own)["user"].to_list() for name, own in found.items()} == {
        "east": ["east"] * 30,
        "west": ["west"] * 29,
    }


def test_a_real_collection_with_arrays_and_requeues_is_listed_whole(tmp_path):
    import_history(CAPTURES / "slurm-24.11/sacct-P.txt", store=tmp_path / "store")
    (found,) = catalogues(tmp_path / "store", tmp_path / "cache").values()
    assert_frame_equal(in_order(everything(found)), in_order(read_jobs(tmp_path / "store")))


def test_slurms_latest_word_replaces_an_unfinished_record_once(tmp_path):
    running, waiting = (
        {"State": "RUNNING", "End": "Unknown"},
        {"State": "PENDING", "Start": "Unknown", "End": "Unknown"},
    )
    stored = [
        sacct_row(1, JobIDRaw=1),
        sacct_row(2, JobIDRaw=2, **running),
        sacct_row("3_[1-9]", JobIDRaw=3, **waiting),
    ]
    later = [sacct_row(1, JobIDRaw=1), sacct_row(2, JobIDRaw=2), sacct_row("3_[2-9]", JobIDRaw=3, **waiting)]
    import_history(write_sacct(tmp_path / "stored.txt", stored), store=tmp_path / "store")
    fill(tmp_path / "store", recording(2, 0, 600, [gpu(0)]))
    recent = Recent(read_jobs(write_sacct(tmp_path / "later.txt", later)).select(History().jobs.columns))
    moment = datetime.fromtimestamp(T0, UTC)
    queue = [QueuedJob("3_1", "4", "u1", "a1", "gpu", "job", "RUNNING", None, moment, moment, ("g1",), 1)]
    catalogue = catalogues(tmp_path / "store", tmp_path / "cache")[""].with_recent(recent.with_queue(queue, moment))
    found = in_order(catalogue.listed(catalogue.rows_of(pl.lit(True))))
    assert found["job_id", "state"].rows() == [
        ("1", "COMPLETED"),
        ("2", "COMPLETED"),
        ("3_1", "RUNNING"),
        ("3_[2-9]", "PENDING"),
    ]
    assert found["wasted_gpu_hours"][1] > 0 and everything(catalogue).height == 4


def test_a_damaged_part_of_the_cache_is_made_again(tmp_path):
    store, cache = small_store(tmp_path), tmp_path / "cache"
    catalogues(store, cache)[""].index.parts[0].write_bytes(b"PAR1")
    with pytest.raises(FallowError, match="made again"):
        catalogues(store, cache)
    assert catalogues(store, cache)[""].jobs.height == 164


def test_a_failed_reading_of_the_store_is_told_until_one_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "_REST", 0)
    (cache := tmp_path / "cache").mkdir()
    with closing(Indexer(store := small_store(tmp_path), cache, Thresholds(), 4096)) as own:
        own.update({})
        import_history(write_sacct(tmp_path / "old.txt", [sacct_row(1)]), store=store)
        (store / "fallow-store.json").rename(tmp_path / "away")
        for _ in range(2):
            with pytest.raises(FallowError, match="not a Fallow store"):
                own.update({})
        (tmp_path / "away").rename(store / "fallow-store.json")
        time.sleep(5)
        assert own.update({}) and own.catalogues[""].jobs.height == 165


def test_a_job_whose_end_reaches_the_database_late_is_kept(tmp_path, monkeypatch):
    def history(**changes):
        return History(
            read_jobs(write_sacct(tmp_path / "log", [sacct_row(1, JobIDRaw=1, **changes)])).select(SCHEMA.names())
        )

    answers, now = iter([history(State="RUNNING", End="Unknown"), History()]), datetime.fromtimestamp(T0 + HOUR, UTC)
    monkeypatch.setattr("fallow.portal.recent.ask_for_period", lambda *_: next(answers))
    monkeypatch.setattr("fallow.portal.recent.ask_for_jobs", lambda ids: history() if ids == ["1"] else History())
    found = Recent().renewed(None, now).renewed(None, now + timedelta(hours=1))
    assert found.jobs["job_id", "state"].rows() == [("1", "COMPLETED")]
