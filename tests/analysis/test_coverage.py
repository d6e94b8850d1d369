"""Which silences are holes in a log, and which times are impossible."""

import random

import pytest
from helpers.support import HOUR, T0, run, run_json, sacct_row, seeds, write_sacct

from fallow import read_jobs
from fallow.model.jobs.coverage import estimate_coverage

DAY = 24 * HOUR
# T0 is a Thursday.
MONDAY = 4 * DAY


def holes(tmp_path, arrivals, run_s=600, more=()):
    rows = [sacct_row(nth, round(at), 0, run_s) for nth, at in enumerate(sorted(arrivals), 1)]
    return len(estimate_coverage(read_jobs(write_sacct(tmp_path / "log", [*rows, *more])))) - 1


def poisson(seed, a_day, days):
    rng = random.Random(seed)
    return [MONDAY + rng.uniform(0, days * DAY) for _ in range(round(a_day * days))]


@pytest.mark.parametrize(("a_day", "missing_days"), [(130, 2), (130, 13), (20, 3), (2, 20)])
def test_a_hole_is_found_by_the_logs_own_rate(a_day, missing_days, tmp_path):
    arrivals = poisson(0, a_day, 100)
    hole = MONDAY + 36 * DAY, MONDAY + (36 + missing_days) * DAY
    assert holes(tmp_path, arrivals) == 0
    assert holes(tmp_path, [at for at in arrivals if not hole[0] < at < hole[1]]) == 1


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_weekends_bursts_and_a_quiet_clusters_weeks_are_no_holes(seed, tmp_path):
    office = [at for at in poisson(seed, 400, 60) if (at - MONDAY) // DAY % 7 < 5 and 9 <= at % DAY / HOUR < 17]
    bursts = [at + minute * 60 for at in poisson(seed, 0.1, 365) for minute in range(50)]
    assert [holes(tmp_path, arrivals) for arrivals in (office, bursts, poisson(seed, 0.15, 730))] == [0, 0, 0]


def test_a_cluster_that_is_full_of_long_jobs_has_no_hole(tmp_path):
    arrivals = [at for at in poisson(0, 100, 30) if not 8 * DAY < at - MONDAY < 11 * DAY]
    long_jobs = [sacct_row(90_000 + nth, MONDAY + 7 * DAY, 0, 5 * DAY) for nth in range(4)]
    assert (holes(tmp_path, arrivals), holes(tmp_path, arrivals, more=long_jobs)) == (1, 0)


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        ({"Submit": T0 - 400 * DAY, "Eligible": T0 - 400 * DAY}, "a wait of over a year"),
        ({"End": T0 + 900 * DAY}, "a run of over two years"),
        ({"ElapsedRaw": 900 * DAY}, "a run of over two years"),
        ({"Submit": 10**8, "Eligible": 10**8, "Start": 10**8, "End": 10**8 + HOUR}, "years away"),
        ({"Submit": 4 * 10**9, "Eligible": 4 * 10**9, "Start": 4 * 10**9, "End": 4 * 10**9 + HOUR}, "years away"),
    ],
)
def test_an_impossible_time_rejects_its_row_aloud_and_moves_no_figure(times, problem, tmp_path):
    rows = [sacct_row(n, n * HOUR, 60) for n in range(1, 9)]
    clean, spoilt = (
        write_sacct(tmp_path / "clean", rows),
        write_sacct(tmp_path / "spoilt", [*rows, sacct_row(9, **times)]),
    )
    assert run_json("usage", spoilt, "--by", "month") == run_json("usage", clean, "--by", "month")
    assert "line 10: " in (told := run("jobs", spoilt).stderr) and problem in told


def test_a_job_that_was_held_for_over_a_year_is_possible(tmp_path):
    assert run_json("jobs", write_sacct(tmp_path / "log", [sacct_row(1, Submit=T0 - 400 * DAY)]))[0]["wait_s"] == 0


def test_the_quiet_first_years_of_a_site_that_grew_are_possible(tmp_path):
    times = [year * 365 * DAY for year in range(8)] + [8 * 365 * DAY + nth * HOUR for nth in range(400)]
    log = write_sacct(tmp_path / "log", [sacct_row(nth, at) for nth, at in enumerate(times, 1)])
    assert run_json("usage", log)[0]["jobs"] == 408
