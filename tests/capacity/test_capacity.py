"""Purchases, against queues with known answers and against `fallow whatif`."""

import random

import polars as pl
import pytest
from helpers.queues import draw_jobs, erlang_wait_s, waits_in_turn, write_queue
from helpers.support import (
    CENTRE,
    FULL,
    HOUR,
    T0,
    jobstats,
    refusal,
    run,
    run_json,
    sacct_row,
    undocumented,
    write_sacct,
)

import fallow
from fallow.analysis.cluster.demand import measure_trend, monthly_variation_pct
from fallow.model.jobs.table import TIME
from fallow.model.units import DAY, MONTH, YEAR

CONF = """AccountingStorageEnforce=limits
NodeName=a[1-2] CPUs=32 RealMemory=256000 Gres=gpu:a100:2
NodeName=h[1-2] CPUs=32 RealMemory=256000 Gres=gpu:h100:2
PartitionName=a100 Nodes=a[1-2]
PartitionName=h100 Nodes=h[1-2]
"""


def types(result, field):
    return {row["gpu_type"]: row[field] for row in result["by_gpu_type"]}


def bought(option):
    return {own["gpu_type"]: own["gpus"] for own in option["purchases"]}


def queue(gpu_type, offered, at_once=4, cpus=1, gib=4, seed=0, delay_s=0, peak_mib=None):
    """1,000 jobs of one type, started in turn with `at_once` running."""
    arrival, took = draw_jobs(1000, 3.5, seed)
    took = (took * offered / 3.5).astype(int).clip(1)
    waits, chance = waits_in_turn(arrival, took, at_once) + delay_s, random.Random(seed)
    tres = f"cpu={cpus},gres/gpu:{gpu_type}=1,gres/gpu=1,mem={gib}G,node=1"
    rows = []
    for nth, times in enumerate(zip(arrival.tolist(), waits.tolist(), took.tolist(), strict=True)):
        more = {"AllocTRES": tres, "Partition": gpu_type, "User": f"u{chance.randrange(8)}", "Account": gpu_type}
        more |= {"NodeList": f"{gpu_type[0]}{nth % 2 + 1}", "Timelimit": "2-00:00:00"}
        more |= {"AdminComment": jobstats([90], peak_mib) if peak_mib else ""}
        rows.append(sacct_row(10_000 * (seed + 1) + nth, *times, **more))
    return rows


@pytest.fixture
def capacity(tmp_path, monkeypatch):
    """The A100s are a quarter full. The plan has tests of its own."""
    monkeypatch.setattr("fallow.api.capacity.compare_changes", lambda *_, **__: (None, []))
    monkeypatch.setattr("fallow.api.capacity.make_plan", lambda *_: None)

    def call(h100, *options, conf=CONF, how=run_json, a100=None):
        (tmp_path / "slurm.conf").write_text(conf)
        log = write_sacct(tmp_path / "log", h100 + (queue("a100", 1, seed=1) if a100 is None else a100))
        return how("capacity", log, "--cluster", tmp_path / "slurm.conf", "--out", tmp_path / "c.html", *options)

    return call


def test_the_centre_needs_h100s_and_the_curve_agrees_with_whatif(tmp_path):
    result = run_json("capacity", *CENTRE, "--target-wait", "1h", "--out", tmp_path / "c.html")
    assert (
        types(result, "add_gpus") == {"a100": 0, "h100": 4} and result["verdict"] == "buy" and not undocumented(result)
    )
    assert types(result, "used_pct") == pytest.approx({"a100": 30, "h100": 99}, abs=1)
    assert types(result, "mean_wait_s")["h100"] == pytest.approx(7.5 * HOUR, rel=0.02)
    assert types(result, "waits_for") == {"a100": None, "h100": "gpus"}
    (move,) = result["free_options"]
    assert (move["moves"][0]["target"], move["basis"], move["purchases"]) == ("a100", "assumed", [])
    curve = {point["add_gpus"]: point["all_jobs_mean_wait_s"] for point in types(result, "curve")["h100"]}
    for gpus in (4, 8, 16) if FULL else (4,):
        asked = run_json("whatif", *CENTRE, "--add-gpus", f"h100={gpus}", "--out", tmp_path / str(gpus))
        assert curve[gpus] == pytest.approx(asked["scenarios"][0]["mean_wait_s"], rel=0.01)
        assert curve[0] == pytest.approx(asked["baseline"]["mean_wait_s"], rel=0.01)


def test_the_curve_of_a_random_queue_is_that_of_theory(tmp_path):
    jobs = draw_jobs(200_000 if FULL else 5000, 1.5, 0)
    log, options = write_queue(tmp_path / "log", *jobs, 2), fallow.CapacityOptions(target_wait_s=6 * HOUR)
    result = fallow.plan_capacity(log, options, cluster=fallow.ClusterOptions(None, 2, 1, 8))
    points = result.by_gpu_type[0].curve.filter(pl.col("gpus") <= 4).to_dicts()
    assert result.verdict == "enough" and len(points) == 3
    for point in points:
        assert point["mean_wait_s"] == pytest.approx(waits_in_turn(*jobs, point["gpus"]).mean(), rel=0.02)
        assert point["low_wait_s"] < point["mean_wait_s"] < point["high_wait_s"]
        assert point["mean_wait_s"] == pytest.approx(erlang_wait_s(point["gpus"], 1.5), rel=0.05 if FULL else 0.25)


def fewest_in_turn(offered, load, target_s):
    arrival, took = draw_jobs(1000, 3.5, 0)
    waits = (
        waits_in_turn((arrival / load).astype(int), took * offered / 3.5, 4 + more).mean() for more in range(0, 99, 2)
    )
    return 2 * next(nodes for nodes, wait_s in enumerate(waits) if wait_s <= target_s)


def test_growth_buys_the_fewest_whole_nodes_each_before_it_is_needed(capacity):
    result = capacity(queue("h100", 1.8), "--growth-pct", "100%", "--years", 1.5, "--target-wait", "30m")
    assert types(result, "add_gpus") == {"a100": 0, "h100": fewest_in_turn(1.8, 2**1.5, 1800)}
    least, most = types(result, "add_gpus_range")["h100"]
    assert least <= types(result, "add_gpus")["h100"] <= most
    needed = [fewest_in_turn(1.8, 2 ** (quarter / 4), 1800) for quarter in range(1, 7)]
    first, *_ = result["schedule"]
    months = (
        pl.Series([first["by"], result["until"]]).str.to_datetime(time_zone="UTC").dt.epoch("s") / MONTH
    ).to_list()
    assert round((months[0] - months[1]) / 3) == needed.count(0) > 0
    assert sum(own["gpus"] for own in result["schedule"]) == needed[-1]


def test_a_new_type_is_weighed_by_its_speed_and_price(capacity):
    options = ("--target-wait", "5m", "--new-type", "B200,speedup=4", "--gpu-watts", "b200=1000")
    cheap, dear = (capacity(queue("h100", 3.5), *options, f"--gpu-cost=h100=30000,b200={n}") for n in (40_000, 900_000))
    assert list(map(bought, cheap["options"])) == [{"b200": 2}, {"h100": fewest_in_turn(3.5, 1, 300)}]
    assert types(cheap, "add_gpus") == {"a100": 0, "h100": 0, "b200": 2} and types(dear, "add_gpus")["b200"] == 0
    new = cheap["options"][0]
    assert (new["basis"], new["price"], new["power_kw"]) == ("assumed", 80_000, 2) and not undocumented(cheap)
    assert new["cost_a_year"] == pytest.approx(80_000 * 0.3 + 2 * 1.4 * 0.15 * 8766)


def test_a_new_type_gets_no_job_that_overfills_its_memory(capacity):
    result = capacity(
        queue("h100", 3.5, peak_mib=30_000), "--new-type", "l4,speedup=9", "--gpu-memory", "l4=24G,h100=80G"
    )
    assert list(map(bought, result["options"])) == [{"h100": 2}] and types(result, "obstacle")["l4"] == "too_large"


def test_a_type_does_not_win_because_its_power_is_unknown(capacity):
    result = capacity(queue("h100", 3.5), "--new-type", "b200,speedup=1", "--gpu-cost", "h100=30000,b200=33000")
    assert [(bought(own), own["cost_a_year"]) for own in result["options"]] == [
        ({"h100": 2}, pytest.approx(18_000)),
        ({"b200": 2}, pytest.approx(19_800)),
    ]


def test_falling_demand_does_not_excuse_todays_waits(capacity):
    assert capacity(queue("h100", 3.8), "--growth-pct", -50)["verdict"] == "buy"


def test_the_replays_error_is_not_credited_to_a_change(capacity):
    rows = queue("h100", 3.5, delay_s=900, peak_mib=30_000)
    recorded_s = sum(row["Start"] - row["Submit"] for row in rows) / len(rows)
    options = ("--gpu-memory", "a100=24G,h100=80G", "--no-calibrate", "--target-wait", f"{recorded_s - 300:.0f}s")
    result = capacity(rows, *options)
    assert types(result, "add_gpus")["h100"] == 2 and result["free_options"][0]["saves"] is False
    assert result["options"][0]["wait_without_purchase_s"] == pytest.approx(recorded_s)


def test_a_handful_of_jobs_that_waited_buys_nothing(capacity):
    result = capacity(queue("h100", 1), a100=queue("a100", 1, seed=1, delay_s=2 * HOUR)[:15])
    assert (result["verdict"], types(result, "add_gpus")) == ("unknown", {"a100": None, "h100": 0})


def test_a_new_successors_speed_counts_through_the_type_that_it_is_like(capacity):
    result = capacity(queue("h100", 1), "--retire", "h100=l4", "--new-type", "l4,speedup=0.5,like=a100")
    assert types(result, "slowdown")["h100"] == 6 and types(result, "add_gpus")["l4"] > 6


def test_a_retired_types_jobs_go_to_its_heir_at_that_ones_speed(capacity):
    options = ("--retire", "h100", "--target-wait", "30m")
    same, slower = (capacity(queue("h100", 3.5), *options, "--slowdown", f"a100={n}") for n in (1, 3))
    assert types(same, "replaced_by") == {"a100": None, "h100": "a100"} and "successor's memory" in same["warnings"][0]
    # The work of 1 + 3.5 GPUs, and of 1 + 10.5.
    assert 4.5 < 4 + types(same, "add_gpus")["a100"] <= 8 and 11.5 < 4 + types(slower, "add_gpus")["a100"] <= 16


def test_only_jobs_whose_measured_memory_fits_are_moved(capacity):
    options = ("--gpu-memory", "a100=24G,h100=80G", "--slowdown", 1.5)
    small, large = (capacity(queue("h100", 3.5, peak_mib=mib), *options)["free_options"][0] for mib in (9000, 30_000))
    assert small["moves"][0]["fit"] == "measured" and small["moved_jobs"] > 100 and not small["purchases"]
    assert small["added_run_s"] == pytest.approx(0.5 * 2 * HOUR, rel=0.2)
    assert large["moved_jobs"] == 0 and bought(large) == {"h100": 2}


def test_jobs_that_can_use_either_type_need_only_the_cheaper(capacity):
    arrival, took = draw_jobs(1000, 7.4, 0)
    times = zip(arrival.tolist(), waits_in_turn(arrival, took, 8).tolist(), took.tolist(), strict=True)
    same = {"AllocTRES": "cpu=1,gres/gpu=1,node=1", "Partition": "gpu", "Timelimit": "2-00:00:00"}
    rows = [sacct_row(nth + 1, *own, **same, NodeList="ah"[nth % 2] + "1") for nth, own in enumerate(times)]
    conf = CONF.split("PartitionName")[0] + "PartitionName=gpu Nodes=ALL\n"
    result = capacity(rows, "--gpu-cost", "a100=9000,h100=30000", "--target-wait", "30m", conf=conf, a100=[])
    assert types(result, "add_gpus") == {"a100": 2, "h100": 0}


@pytest.mark.parametrize(("size", "scarce"), [({"cpus": 32}, "cpus"), ({"gib": 250}, "memory")])
def test_jobs_that_wait_for_the_host_are_told_so(size, scarce, capacity, tmp_path):
    assert types(capacity(queue("h100", 1.7, at_once=2, **size)), "waits_for")["h100"] == scarce
    assert "Not yet: jobs wait for" in (tmp_path / "c.html").read_text()


def test_a_target_that_no_purchase_meets_says_why(capacity, tmp_path):
    (tmp_path / "assoc").write_text("Account|User|ParentName|GrpTRES\nh100||root|gres/gpu=2\n")
    result = capacity(queue("h100", 1.7, at_once=2), "--slurm-config", tmp_path / "assoc")
    assert result["verdict"] == "unreachable" and types(result, "obstacle") == {"a100": None, "h100": "limits"}
    assert types(result, "add_gpus") == {"a100": 0, "h100": None} and types(result, "waits_for")["h100"] == "limits"
    assert "limits on users or accounts, not for hardware" in (tmp_path / "c.html").read_text()


@pytest.mark.parametrize(
    "h100", [queue("h100", 1, delay_s=9 * HOUR), queue("h100", 3.9, at_once=99)], ids=["long", "short"]
)
def test_a_poor_fit_gives_no_number(h100, capacity, tmp_path):
    result = capacity(h100, "--no-calibrate", "--growth-pct", 50)
    assert result["verdict"] == "unknown" and not result["options"] and not result["schedule"]
    assert types(result, "add_gpus")["h100"] is None and types(result, "curve")["h100"] is None
    assert "Cannot say" in (tmp_path / "c.html").read_text()


def test_anonymising_leaves_no_name_of_the_sites_own(capacity, tmp_path):
    rows = [{key: str(value).replace("h100", "secret") for key, value in row.items()} for row in queue("h100", 3.5)]
    text = capacity(rows, "--anonymize", conf=CONF.replace("h100", "secret"), how=run).stdout
    assert "Buy 2" in text and "secret" not in text + (tmp_path / "c.html").read_text().partition("<script")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu-cost b300=5", "no GPU of the type 'b300'. The types are a100 and h100."),
        ("--retire v100", "The types are a100 and h100."),
        ("--retire a100,h100", "no type is left"),
        ("--new-type b200,speedup=2,like=v100", "The types are a100 and h100."),
        ("--new-type h100,speedup=2", "already"),
        ("--new-type b200", "takes a name and a speedup"),
        ("--new-type b200,speedup=nan", "a speed-up must be a number"),
        ("--target-wait soon", "--target-wait: 'soon' is not a duration"),
        ("--target-wait 0", "1 second to 30 days"),
        ("--growth-pct nan", "--growth-pct takes"),
        ("--growth-pct 300 --years 5", "no log foretells"),
        ("--slowdown 0.5", "from 1 to 100"),
    ],
)
def test_bad_input_is_named(options, message, capacity):
    assert message in capacity(queue("h100", 1), *options.split(), how=refusal)


def test_the_trend_and_the_variation_are_those_that_were_planted():
    days = pl.int_range(360, eager=True)
    jobs = pl.DataFrame({"submit": ((T0 + days * DAY) * 1000).cast(TIME), "size": 1}).with_columns(eligible="submit")
    covers, rising = [(T0, T0 + 360 * DAY)], 1000 * (1 + 0.4 * (days - 178) * DAY / YEAR)
    assert measure_trend(jobs.with_columns(run_s=rising), covers).growth_pct == pytest.approx(40)
    uneven = jobs.with_columns(run_s=800 + 400 * (days // 30 % 2))
    assert monthly_variation_pct(uneven, covers) == pytest.approx(20 * (12 / 11) ** 0.5)
    assert measure_trend(uneven, [(T0, T0 + 50 * DAY)]) is None


def test_the_saved_demo_can_be_priced_and_stays_labelled(tmp_path):
    fallow.save_demo(tmp_path / "demo")
    result = run_json("price", tmp_path / "demo")
    assert result["traits"] == ["generated"] and [rate["current_su_per_gpu_hour"] for rate in result["rates"]] == [
        60,
        180,
    ]
    assert fallow.read_jobs(tmp_path / "demo").height == 7400
    assert sum(row["wasted_gpu_hours"] for row in run_json("usage", tmp_path / "demo", "--by", "gpu_type")) > 5000
    assert "must not mix with real ones" in refusal("demo", "--save", tmp_path / "demo", "--out", tmp_path / "d.html")
    if FULL:
        planned = run_json("capacity", tmp_path / "demo", "--out", tmp_path / "c.html")
        assert planned["traits"] == ["generated"] and planned["free_options"][0]["steps"]
