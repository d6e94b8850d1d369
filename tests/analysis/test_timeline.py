"""A cluster's hours while its nodes come, go, break and are reserved, against a count of every hour."""

import random
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from helpers.collections import CPUS, node_lines, write_collection
from helpers.support import HOUR, T0, run, sacct_row, seeds, write_sacct
from hypothesis import given
from hypothesis import strategies as st

from fallow import Filter, SlurmOptions
from fallow.analysis.cluster.use import measure_use
from fallow.api.inputs import read_history, scope_of
from fallow.ingest.inputs import Inputs
from fallow.model.timeline import Timeline

DAY = 24 * HOUR
SLICES = ("used", "unselected", "maintenance", "down", "reserved", "idle")


def use_of(*sources, resource="gpus", **options):
    inputs = Inputs.of(list(sources), **options)
    return measure_use(scope_of(inputs, read_history(inputs)), resource)


def hours(use):
    return {name: getattr(use, f"{name}_hours") or 0 for name in SLICES}


def after(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC)


def generated(rng):
    """Two days of hours. Returns the eras' nodes, and jobs that fit, outages and reservations that overlap freely."""
    everything = {f"g{nth}": rng.choice([1, 2, 4, 8]) for nth in range(6)}
    edges = [0, *sorted(rng.sample(range(1, 48), 3)), 48]
    eras = [
        (begin, end, {name: gpus for name, gpus in everything.items() if name == "g0" or rng.random() < 0.7})
        for begin, end in pairwise(edges)
    ]
    has = Counter(
        {(name, hour): gpus for begin, end, own in eras for name, gpus in own.items() for hour in range(begin, end)}
    )

    def span():
        return sorted(rng.sample(range(49), 2))

    free, jobs = has.copy(), []
    for nth in range(80):
        hosts = rng.sample(list(everything), rng.choice([1, 1, 2])) if nth else ["g0"]
        begin, gpus = rng.randrange(48) if nth else 0, rng.choice([1, 1, 2]) if nth else 1
        end = min(48, begin + rng.randint(1, 9))
        cells = [(host, hour) for host in hosts for hour in range(begin, end)]
        if all(free[cell] >= gpus for cell in cells):
            free.subtract(dict.fromkeys(cells, gpus))
            jobs.append((hosts, begin, end, gpus, "u1" if nth % 3 == 0 else "u2"))
    down = {(rng.choice(list(everything)), begin): end for begin, end in (span() for _ in range(5))}
    held = [(rng.choice(["MAINT", "SPEC_NODES"]), rng.sample(list(everything), 2), *span()) for _ in range(4)]
    return eras, has, jobs, down, held


def counted_by_hand(has, jobs, down, held):
    found = Counter(dict.fromkeys(SLICES, 0))
    for (node, hour), gpus in has.items():
        for hosts, begin, end, own, user in jobs:
            if node in hosts and begin <= hour < end:
                found["used" if user == "u1" else "unselected"] += own
                gpus -= own
        flags = {flag for flag, hosts, begin, end in held if node in hosts and begin <= hour < end}
        is_down = any(name == node and begin <= hour < end for (name, begin), end in down.items())
        found["maintenance" if "MAINT" in flags else "down" if is_down else "reserved" if flags else "idle"] += gpus
    return dict(found)


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_the_slices_of_the_hours_add_up_and_each_equals_a_count_by_hand(seed, tmp_path):
    eras, has, jobs, down, held = generated(random.Random(seed))
    rows = [
        sacct_row(
            nth,
            begin * HOUR,
            0,
            (end - begin) * HOUR,
            gpus * len(hosts),
            len(hosts),
            NodeList=",".join(hosts),
            User=user,
        )
        for nth, (hosts, begin, end, gpus, user) in enumerate(jobs, 1)
    ]
    events = {
        "down": [(node, begin * HOUR, end * HOUR) for (node, begin), end in down.items()],
        "reservations": [
            (f"r{nth}", flag, ",".join(hosts), 2 * CPUS, begin * HOUR, end * HOUR)
            for nth, (flag, hosts, begin, end) in enumerate(held)
        ],
    }
    sources = [
        write_collection(tmp_path / f"{end}.zip", begin * HOUR, end * HOUR, rows, nodes, **events)
        for begin, end, nodes in eras
    ]
    if seed % 2:
        for source in random.Random(seed).sample(sources, len(sources)):
            run("import", source, "--store", tmp_path / "store")
        sources = [tmp_path / "store"]
    use = use_of(*sources, where=Filter(users="u1"))
    assert hours(use) == pytest.approx(counted_by_hand(has, jobs, down, held), abs=1e-9)
    assert sum(hours(use).values()) == pytest.approx(use.capacity_hours, abs=1e-9) == has.total()
    assert use.up_hours == pytest.approx(has.total() - use.down_hours - use.maintenance_hours)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10), st.sampled_from("abc")), max_size=6))
def test_the_last_era_that_was_laid_over_a_moment_holds(layers):
    timeline, by_hand = Timeline("-"), ["-"] * 32
    for begin, length, value in layers:
        timeline = timeline.with_era((begin, begin + length), value)
        by_hand[begin : begin + length] = value * length
    assert [value for begin, end, value in timeline.eras((0, 32)) for _ in range(begin, end)] == by_hand


def day_long(days, node="g1"):
    return [sacct_row(day + 1, day * DAY, 0, DAY, 4, NodeList=node) for day in days]


@pytest.mark.parametrize(
    ("before", "now", "gpu_days"),
    [
        ({"g1": 4}, {"g1": 4, "g2": 8}, 4 * 3 + 12 * 7),
        ({"g1": 4, "old1": 2, "old2": 2}, {"g1": 4, "g2": 8}, 8 * 3 + 12 * 7),
    ],
    ids=["added", "retired"],
)
def test_one_collection_is_traced_back_through_slurms_record_of_its_sizes(before, now, gpu_days, tmp_path):
    sizes = [(-DAY, 3 * DAY, before), (3 * DAY, None, now)]
    source = write_collection(tmp_path / "c.zip", 0, 10 * DAY, day_long(range(10)), now, sizes=sizes)
    assert (use_of(source).capacity, use_of(source).capacity_hours) == (12, 24 * gpu_days)
    assert use_of(source, where=Filter(until=after(2 * DAY))).capacity == sum(before.values())
    printed = " ".join(run("report", source, "--out", tmp_path / "r.html").stdout.split())
    assert f"it had 12 GPUs at the end, and {gpu_days / 10:.2g} on average" in printed


def test_a_description_given_with_an_import_holds_for_that_imports_period(tmp_path):
    def imported(days, gpus):
        (tmp_path / "nodes").write_text(node_lines({"g1": gpus}))
        log = write_sacct(
            tmp_path / "log", [sacct_row(n + 1, n * HOUR, 0, HOUR) for n in range(24 * days[0], 24 * days[1] + 1)]
        )
        run("import", log, "--store", tmp_path / "store", "--cluster", tmp_path / "nodes")
        return [
            use_of(tmp_path / "store", where=Filter(after(day * DAY), after(day * DAY + HOUR))).capacity
            for day in (1, days[1] - 1)
        ]

    assert [imported((0, 5), 4), imported((5, 10), 8)] == [[4, 4], [4, 8]]
    assert imported((0, 5), 2) == [2, 2] and use_of(tmp_path / "store").capacity == 8
    later = write_collection(tmp_path / "c.zip", 10 * DAY, 12 * DAY, day_long([10, 11]), {"g1": 16})
    run("import", later, "--store", tmp_path / "store")
    assert [use_of(tmp_path / "store", where=Filter(until=after(day * DAY))).capacity for day in (2, 8, 12)] == [
        2,
        8,
        16,
    ]


def test_an_outage_that_had_not_ended_counts_only_until_it_was_last_seen(tmp_path):
    nodes = {"g1": 4, "g2": 4}
    first = write_collection(tmp_path / "a.zip", 0, 2 * DAY, day_long([0, 1]), nodes, down=[("g2", DAY, None)])
    still = write_collection(tmp_path / "b.zip", 2 * DAY, 3 * DAY, day_long([2]), nodes, down=[("g2", DAY, None)])
    mended = write_collection(tmp_path / "c.zip", 30 * DAY, 32 * DAY, day_long([30, 31]), nodes)
    assert use_of(first, mended).down_hours == 4 * 24 and use_of(still, first, mended).down_hours == 4 * 48


def test_reserved_cores_leave_their_nodes_gpus_free_and_jobs_in_them_are_not_counted_twice(tmp_path):
    inside = sacct_row(1, 0, 0, HOUR, 0, NodeList="g1", Reservation="cores")
    source = write_collection(
        tmp_path / "c.zip", 0, 2 * HOUR, [inside], {"g1": 4}, reservations=[("cores", "", "g1", 8, 0, 2 * HOUR)]
    )
    assert (use_of(source, resource="cpus").reserved_hours, use_of(source).reserved_hours) == (15, 0)


def test_a_listing_of_reservations_can_be_given_beside_a_log(tmp_path):
    source = write_collection(tmp_path / "c.zip", 0, 2 * DAY, day_long([0]), {"g1": 4})
    lines = [f"{name}|m|MAINT|g1|{T0 + DAY}|{T0 + DAY + length}\n" for name, length in (("lab", HOUR), ("other", DAY))]
    (listing := tmp_path / "listing").write_text("".join(["Cluster|Name|Flags|NodeName|TimeStart|TimeEnd\n", *lines]))
    assert use_of(source, slurm=SlurmOptions(listing)).maintenance_hours == 4
    assert "--slurm-config" in run("report", source, listing, "--out", tmp_path / "r.html", status=2).stderr
