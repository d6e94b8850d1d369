"""Rates, steps, bills and the audit, against values worked out by hand."""

import csv
import json
import random
import sys
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import polars as pl
import pytest
from helpers.priced_log import CONF, DAY, WEIGHTS, billing_of, site_log
from helpers.support import (
    CAPTURES,
    CENTRE,
    HOUR,
    T0,
    jobstats,
    refusal,
    run,
    run_json,
    sacct_row,
    seeds,
    undocumented,
    write_sacct,
)
from price_loop import draw_case, excess_pct, fixed, ten_percent

import fallow
from fallow.analysis.cluster.pools import CPU_POOL, PoolUse, measure_pools, with_pools
from fallow.api.inputs import read_history, scope_of
from fallow.formats.cluster.budgets import read_budgets
from fallow.ingest.inputs import Inputs
from fallow.model.jobs.table import OUTAGE_SCHEMA, RECORDED_BILLING
from fallow.pricing.choosing import goes_against_demand
from fallow.pricing.ledger import read_ledger
from fallow.pricing.market import steered
from fallow.pricing.options import Bounds
from fallow.pricing.steering import Period, Step, next_steps
from fallow.slurm.billing import billable, parse_weights


@pytest.fixture
def price(tmp_path):
    def call(rows, *options, conf=CONF, how=run_json, days=10, at=0):
        (tmp_path / "slurm.conf").write_text(conf)
        period = [] if days is None else ["--since", T0 + at + 4 * HOUR, "--until", T0 + at + days * DAY]
        return how(
            "price", write_sacct(tmp_path / "log", rows), "--cluster", tmp_path / "slurm.conf", *period, *options
        )

    return call


def by_type(result, field="su_per_gpu_hour"):
    return {rate["gpu_type"]: rate[field] for rate in result["rates"]}


def verdicts(result):
    return [rate["step"]["verdict"] for rate in result["rates"]]


def test_a_speed_up_alone_gives_a_rate_and_its_working():
    result = run_json("price", "--speedup", 30)
    (rate,) = result["rates"]
    assert (result["su_per_gpu_hour"], rate["su_per_shard_hour"], rate["su_per_mig_slice_hour"]) == (30, 3.75, 4.286)
    text = run("price", "--speedup", 30).stdout
    assert all(
        part in text for part in ("30 SU", "30 times as fast as one core", "scarcity: 0%", "ACCESS, H100 (2026-04")
    )
    assert not undocumented(result)


def test_mixes_nodes_costs_and_adjustments_each_have_their_line():
    mix = ("--speedup", "a100=0.5@75", "--speedup", "A100=2@25", "--against", "node", "--cores", 64)
    costs = ("--gpu-cost", "a100=12000,v100=6000", "--core-cost", 150)
    a100, v100 = run_json("price", *mix, *costs, "--scarcity-pct", 50, "--adoption-pct", 25)["rates"]
    assert [line["su_per_gpu_hour"] for line in a100["first_rate"]["working"]] == [32, 128, 56, 84, 63]
    assert a100["first_rate"]["by_cost"]["su_per_gpu_hour"] == pytest.approx(80)
    assert (v100["first_rate"]["method"], v100["su_per_gpu_hour"]) == (
        "specification",
        pytest.approx(63 * 2.6 / 4, abs=0.06),
    )
    assert {rate["model"] for rate in v100["first_rate"]["other_centres"]} == {"V100"}
    powered = run_json("price", "--gpu-cost", 12000, "--core-cost", 150, "--gpu-watts", 500, "--core-watts", 5)
    hourly = [cost * 0.3 / 8766 / 0.8 + watts * 1.4 * 0.15 / 1000 for cost, watts in ((12000, 500), (150, 5))]
    assert powered["su_per_gpu_hour"] == pytest.approx(hourly[0] / hourly[1], abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((f"--speedup={value}", f"not {float(value)}") for value in ("0", "-3", "nan", "inf")),
        ("--speedup=fast", "'fast' is not a number"),
        ("--speedup=1,500", "'1,500' is not a number"),
        ("--speedup=3 --rate=a100=0", "--rate must be a number above 0"),
        ("--speedup=3 --against=node", "needs --cores"),
        ("--speedup=3 --adoption-pct=100", "--adoption-pct"),
        ("--speedup=3 --min-rate=9 --max-rate=a100=5", "--max-rate is below --min-rate"),
        ("--gpu-cost=9", "needs both --gpu-cost and --core-cost"),
        ("--speedup=b200=3 --nodes=2 --gpus-per-node=4", "no GPU of the type 'b200'"),
        ("--speedup=3 --nodes=2 --cpus-per-node=4", "no GPUs to price"),
        ("measure --cpu=true --cores=4 --gpu=false", "the --gpu command 'false' failed with exit status 1"),
    ],
)
def test_bad_input_is_named(options, message):
    assert message in refusal("price", *options.split())


def test_measure_divides_core_seconds_by_gpu_seconds(monkeypatch, tmp_path):
    clock = tmp_path / "clock"
    clock.touch()
    monkeypatch.setattr("fallow.pricing.benchmark.time.perf_counter", lambda: float(clock.stat().st_size))
    taking = [f"{sys.executable} -Sc 'print(end=\"x\" * {seconds})' >> {clock}" for seconds in (60, 15)]
    result = run_json("price", "measure", "--cpu", taking[0], "--cores", 16, "--gpu", taking[1], "--gpus", 2)
    assert (result["su_per_gpu_hour"], result["cpu_run_s"], result["gpu_run_s"]) == (32, 60, 15)
    assert "of its 16 cores busy" in result["warnings"][0] and not undocumented(result)


@pytest.mark.parametrize(
    ("mode", "gpus", "expected"), [("sum", 0, 3), ("max_tres", 0, 2), ("max_tres_gres", 0, 2), ("max_tres_gres", 1, 4)]
)
def test_the_three_modes_follow_slurms_manual(mode, gpus, expected):
    """The largest of CPUs and memory, plus all GRES, plus licences."""
    weights = parse_weights("CPU=1.0,Mem=0.25G,GRES/gpu=2.0,license/licA=1.5")
    assert billable({"cpu": 1, "mem": 8192, "gres/gpu": gpus}, weights, mode) == expected
    assert billable({"cpu": 1, "mem": 8192, "gres/gpu": gpus, "license/lica": 2}, weights, mode) == expected + 3


@pytest.mark.parametrize("mode", ["sum", "max_tres", "max_tres_gres"])
def test_a_table_of_jobs_is_billed_as_each_would_be(mode, tmp_path):
    chance, text = random.Random(1), "Node=3,cpu=0.7,Mem=0.1G,GRES/gpu=2,GRES/gpu:a100=9.9,GRES/shard=1.1,License/x=0.5"
    names = ("cpu", "gres/gpu:a100", "gres/shard", "license/x", "node")
    held = [{name: chance.randint(1, 9) for name in names} | {"mem": chance.randint(1, 10**5)} for _ in range(200)]
    held = [amounts | {"gres/gpu": amounts["gres/gpu:a100"]} for amounts in held]
    rows = [sacct_row(n, n, AllocTRES=",".join(f"{k}={v}" for k, v in each.items())) for n, each in enumerate(held, 1)]
    jobs = fallow.read_jobs(write_sacct(tmp_path / "log", rows)).sort("submit")
    assert billing_of(jobs, {"gpu": text}, mode) == [int(billable(each, parse_weights(text), mode)) for each in held]


@pytest.mark.parametrize("version", ["22.05", "24.11"])
def test_captured_jobs_are_billed_as_slurm_recorded(version):
    jobs = fallow.read_jobs(CAPTURES / f"slurm-{version}/sacct-P-X.txt").filter(
        RECORDED_BILLING.is_not_null(), pl.col("run_s") >= 0
    )
    gpu = "CPU=1.0,Mem=0.25G,GRES/gpu:a100=30,GRES/gpu:v100=12.5,GRES/shard=3.1"
    assert jobs.height > 10
    assert (
        billing_of(jobs, {"gpu": gpu, "cpu": "CPU=1.0,Mem=0.25G"}, "sum")
        == jobs.select(RECORDED_BILLING).to_series().to_list()
    )


def test_each_type_steps_towards_the_cpu_side(price):
    result = price(site_log((0.8, 0.3, 0.6)))
    assert [(side["name"], side["duty_pct"]) for side in result["sides"]] == [
        ("a100", pytest.approx(80)),
        ("v100", pytest.approx(30)),
        (CPU_POOL, pytest.approx(60)),
    ]
    assert verdicts(result) == ["raise", "lower"] and by_type(result, "current_su_per_gpu_hour") == {
        "a100": 30,
        "v100": 10,
    }
    a100, v100 = by_type(result).values()
    assert 30 < a100 < 45 and 6.66 < v100 < 9 and not result["warnings"] and not undocumented(result)
    assert (
        result["lines"][1]
        == f'PartitionName=gpu TRESBillingWeights="CPU=1,Mem=0.25G,GRES/gpu:a100={a100:g},GRES/gpu:v100={v100:g}"'
    )
    ahead = pl.DataFrame(result["outlook"]["periods"]).filter(period=10, elasticity=1)["duty_pct"]
    assert ahead.max() - ahead.min() < 15


@pytest.mark.parametrize(
    ("duties", "days", "verdict"),
    [
        ((0.61, 0.6, 0.6), 10, "balanced"),
        ((0.99, 0.95, 0.92), 10, "both_full"),
        ((0.3, 0.2, 0.1), 10, "both_idle"),
        ((0.9, 0.2, 0.5), 5, "too_short"),
    ],
)
def test_where_price_is_not_the_lever_the_rates_stay(duties, days, verdict, price):
    result = price(site_log(duties), days=days)
    assert verdicts(result) == [verdict] * 2 and by_type(result) == {"a100": 30, "v100": 10}
    assert result["bills"]["current_su"] == result["bills"]["proposed_su"]


def test_gpus_that_are_held_but_idle_get_no_rise(price):
    rows = [row | {"AdminComment": jobstats([10], 500) * (row["Account"] == "ml")} for row in site_log((0.8, 0.3, 0.6))]
    assert verdicts(price(rows)) == ["allocated_unused", "lower"]


def test_down_time_is_left_out_of_the_duty_cycle(tmp_path):
    (tmp_path / "conf").write_text(CONF)
    rows = [row for row in site_log((0.8, 0.3, 0.6)) if row["NodeList"] != "a2"]
    inputs = Inputs.of(write_sacct(tmp_path / "log", rows), cluster=fallow.ClusterOptions(tmp_path / "conf"))
    history = read_history(inputs)
    down = pl.DataFrame([("a2", history.jobs["start"].min(), None, "DOWN", None, None)], OUTAGE_SCHEMA, orient="row")
    scope = scope_of(inputs, replace(history, outages=down))
    assert measure_pools(with_pools(scope.jobs, scope.cluster), scope)[0].duty_pct == pytest.approx(80, abs=1)


def test_a_cluster_of_only_gpus_balances_its_types_or_says_that_it_cannot(price):
    rows, conf = (
        [row for row in site_log((0.8, 0.4, 0.6)) if row["Account"] == "ml"],
        CONF.split("PartitionName=cpu")[0],
    )
    assert verdicts(price(rows, conf=conf)) == ["raise", "lower"]
    rows = [row for row in rows if "a100" in row["AllocTRES"]]
    assert "nothing to balance against" in " ".join(price(rows, conf=conf.replace(",v1", ""), how=run).stdout.split())


def test_without_weights_the_rates_are_read_from_the_recorded_billing(price, tmp_path):
    nodes = "".join(
        f"NodeName={name} CPUTot=32 Gres={gres} Partitions={partition}\n"
        for name, gres, partition in (
            ("a[1-2]", "gpu:a100:4", "gpu"),
            ("v1", "gpu:v100:4", "gpu"),
            ("c[1-2]", "", "cpu"),
        )
    )
    result = price(site_log((0.8, 0.3, 0.6)), conf=nodes)
    assert by_type(result, "current_su_per_gpu_hour") == {"a100": 30, "v100": 10}
    assert [partition["current_from"] for partition in result["partitions"]] == ["recorded"] * 2


def test_the_rate_in_force_is_the_recorded_one_though_the_weights_have_moved_on(price, tmp_path):
    result = price(site_log((0.6, 0.6, 0.6), rates=(20, 10)))
    assert by_type(result) == {"a100": 20, "v100": 10} and "another billing" in result["warnings"][0]
    assert result["bills"]["current_su"] == result["bills"]["proposed_su"]
    mixed = site_log((0.8, 0.6, 0.6), days=5, rates=(20, 10)) + site_log((0.8, 0.6, 0.6), at=5 * DAY + 4 * HOUR)
    assert verdicts(price(mixed, "--ledger", tmp_path / "l.json")) == ["weights_changed"] * 2
    assert not (tmp_path / "l.json").exists()
    stated = price(site_log((0.6, 0.6, 0.6)), "--rate", "a100=60")["bills"]
    assert stated["current_su"] == stated["proposed_su"]


def test_gaps_in_the_log_change_no_rate_and_no_bill(price):
    rows = site_log((0.6, 0.6, 0.6))
    retired = price([row | {"Partition": "old"} if row["User"] == "u1" else row for row in rows])
    assert retired["bills"]["current_su"] == retired["bills"]["proposed_su"] and "bills stay" in retired["warnings"][0]
    untracked = price([row | {"AllocTRES": "cpu=4,node=1"} for row in rows])
    assert by_type(untracked) == {"a100": 30, "v100": 10} and not untracked["sides"]


def test_the_ledger_keeps_each_period_once_and_narrows_the_range(price, tmp_path):
    path, rows, rate, widths = tmp_path / "rates.json", [], 30, []
    for nth in range(4):
        duty = 0.6 * (rate / 45) ** -0.8
        rows += site_log((duty, 0.6, 0.6), at=nth * 10 * DAY, rates=(rate, 10))[: -20 if nth < 3 else None]
        options = ("--ledger", path, "--until", T0 + (nth + 1) * 10 * DAY)
        result, again = (price(rows, *options, conf=CONF.replace("a100=30", f"a100={rate}"), days=None) for _ in "ab")
        assert result == again and len(read_ledger(path)) == nth + 1
        step = result["rates"][0]["step"]
        rate, (low, high) = step["next_rate"], step["balancing_rate_range"]
        widths.append(high / low)
    assert rate == pytest.approx(45, rel=0.06) and low < 45 < high and widths[-1] < widths[0] ** 0.5
    assert all(a.until == b.since for a, b in pairwise(read_ledger(path)))
    earlier = [row["su_per_gpu_hour"] for row in result["history"] if row["side"] == "a100"]
    assert earlier == [entry.rates["a100"] for entry in read_ledger(path)[:-1]] and not undocumented(result)
    kept = path.read_text()
    assert "a period is recorded once" in price(rows, "--ledger", path, how=refusal)
    path.write_text(kept.replace('"format_version": 1', '"format_version": 2'))
    assert "newer Fallow" in price(rows, "--ledger", path, how=refusal)
    path.write_text(kept[:-40])
    assert "left as it is" in price(rows, "--ledger", path, how=refusal) and path.read_text() == kept[:-40]


def test_a_ledger_of_the_first_format_opens():
    (entry,) = read_ledger(CAPTURES / "format-1/rates.json")
    assert entry.rates == {"a100": 30, "v100": 10} and entry.period.pool(CPU_POOL).duty_pct == pytest.approx(60)


def test_demand_that_ignores_the_price_stops_the_steps():
    sides = (PoolUse("gpu", 8, 99, 80, 80, 0, 0, 2), PoolUse(CPU_POOL, 64, 99, 55, 55, 0, 0, 2))
    periods = [Period({"gpu": 10.0}, sides)]
    while (step := next_steps(periods, {"gpu": Bounds(1, 1e6)})["gpu"]).verdict == "raise" and len(periods) < 12:
        assert step.next_rate <= 1.505 * periods[-1].rates["gpu"]
        periods.append(Period({"gpu": step.next_rate}, sides))
    assert step.verdict == "unresponsive"


def test_the_loop_comes_near_the_best_fixed_rates_where_other_rules_do_not():
    cases = [draw_case(seed) for seed in seeds(2, 20)]
    ours, stepwise, unmoved = (
        fmean(excess_pct(case, rule) for case in cases) for rule in (steered, ten_percent, fixed)
    )
    assert ours < 8 and min(stepwise, unmoved) > 15


@pytest.mark.parametrize(
    ("variation_pct", "periods", "verdict"), [(3, 1, "raise"), (24, 1, "within_variation"), (24, 9, "raise")]
)
def test_a_gap_that_variation_explains_is_chased_only_once_it_persists(variation_pct, periods, verdict):
    def period(swing):
        loads = {"gpu": 70 + swing, CPU_POOL: 56 - swing}
        return Period(
            {"gpu": 40}, tuple(PoolUse(name, 64, 99, pct, pct, 0, 0, variation_pct) for name, pct in loads.items())
        )

    history = [period(6 * (-1) ** nth) for nth in range(periods - 1)] + [period(0)]
    assert next_steps(history, {"gpu": Bounds()})["gpu"].verdict == verdict


def test_the_centres_jammed_type_gets_dearer_against_its_idle_one():
    result = run_json("price", *CENTRE)
    assert verdicts(result) == ["lower", "raise"] and by_type(result)["a100"] < 20 < 40 < by_type(result)["h100"]
    late = pl.DataFrame(result["outlook"]["periods"]).filter(period=10, elasticity=1)
    waits, duties = (dict(late.select("side", name).rows()) for name in ("mean_wait_s", "duty_pct"))
    assert waits["h100"] < 2 * HOUR and duties["a100"] > 75


def test_no_first_rate_goes_against_demand():
    result, stepped = run_json("price", *CENTRE, "--speedup", 30), run_json("price", *CENTRE)
    assert by_type(result) == by_type(stepped) and all(by_type(result, "is_first_rate_refused").values())
    assert by_type(run_json("price", *CENTRE, "--speedup=a100=15,h100=70")) == {"a100": 15, "h100": 70}


def test_no_first_rate_cuts_a_jammed_type_though_variation_allows_no_step():
    step, jammed = Step("within_variation", 100, 78), PoolUse("h100", 16, 99, 87, 87, 200, HOUR)
    assert goes_against_demand(30, 100, step, jammed) and not goes_against_demand(120, 100, step, jammed)


def test_rates_keep_to_their_floor_and_ceiling(price):
    rows = site_log((0.8, 0.3, 0.6))
    floored = price(rows, "--rate=a100=40,v100=1")
    assert (verdicts(floored)[1], by_type(floored)["v100"]) == ("at_floor", 1)
    assert min(row["su_per_gpu_hour"] or 1 for row in floored["outlook"]["periods"]) == 1
    bounded = price(rows, "--max-rate=a100=25", "--min-rate=9.5")
    assert by_type(bounded) == {"a100": 25, "v100": 9.5} and verdicts(bounded)[0] == "at_ceiling"
    assert [run_json("price", "--speedup", times)["su_per_gpu_hour"] for times in (0.2, 5000)] == [1, 5000]


def test_a_first_rate_never_makes_a_faster_type_cheaper(price):
    uni = by_type(run_json("price", CAPTURES / "uni/jobs.txt.gz", "--cluster", CAPTURES / "uni/slurm.conf"))
    assert uni["h100"] > 2 * uni["a100"]
    assert by_type(run_json("price", "--gpu-cost=a100=9000,h100=8000", "--core-cost=100")) == {"a100": 90, "h100": 90}
    # The A100's first rate is refused, and the V100's must stay under its step.
    rates = by_type(price(site_log((0.3, 0.8, 0.6)), "--speedup", 50))
    assert 10 < rates["v100"] <= rates["a100"] < 30


def test_the_rate_by_cost_does_not_depend_on_how_idle_a_type_is():
    result = run_json("price", *CENTRE, "--gpu-cost=a100=15000,h100=30000", "--core-cost=100")
    a100, h100 = (rate["first_rate"]["by_cost"]["su_per_gpu_hour"] for rate in result["rates"])
    assert h100 == pytest.approx(2 * a100)


def test_bills_winners_budgets_and_the_neutral_variant(price, tmp_path):
    def job(number, account, tres):
        return sacct_row(number, 0, 0, 10 * DAY, AllocTRES=tres, Account=account, User=f"={account}", QOS=account)

    rows = [
        job(1, "ml", "cpu=10,gres/gpu:a100=1,gres/gpu=1,node=1"),
        job(2, "chem", "cpu=20,node=1") | {"Partition": "cpu"},
    ]
    (tmp_path / "budgets.csv").write_text('Account,Budget (SU)\nml,"4,800"\nchem,9600\n')
    (tmp_path / "qos").write_text("Name|UsageFactor\nchem|0.5\n")
    options = ("--speedup=a100=90", "--budgets", tmp_path / "budgets.csv", "--slurm-config", tmp_path / "qos")
    result = price(rows, *options, "--bills", tmp_path / "bills.csv", days=None)
    ml, chem = result["bills"]["by_account"]
    assert (ml["current_su"], ml["proposed_su"], ml["change_pct"], chem["proposed_su"]) == (9600, 24_000, 150, 2400)
    assert (ml["current_runs_out"], ml["proposed_runs_out"]) == ("2026-01-06T00:00:00Z", "2026-01-03T00:00:00Z")
    assert chem["current_runs_out"] == "2026-02-10T00:00:00Z" and not undocumented(result)
    with (tmp_path / "bills.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["ml", "chem", "'=ml", "'=chem"]
    neutral = price(rows, *options, "--revenue-neutral", days=None)["bills"]
    assert neutral["proposed_su"] == pytest.approx(neutral["current_su"], rel=1e-3)
    assert [row["change_su"] > 0 for row in neutral["by_account"]] == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no header"),
        ("account,budget\nml,lots", "line 2"),
        ("account,budget\nml,1.500", "thousands"),
        ("account,budget\nml,1\nml,2", "another"),
    ],
)
def test_a_bad_budget_is_named(text, message, tmp_path):
    (tmp_path / "budgets").write_text(text)
    with pytest.raises(fallow.InputError, match=message):
        read_budgets(tmp_path / "budgets")


@pytest.mark.parametrize(
    ("weights", "more", "rules"),
    [
        ("CPU=8,Mem=1G,GRES/gpu=60,GRES/shard=8", "", []),
        ("CPU=8,Mem=1G,GRES/gpu=60", "", ["free_shards"]),
        ("CPU=8,Mem=1G,GRES/gpu:a100=60,GRES/shard=8", "", ["free_gpus"]),
        ("CPU=8,Mem=1G,GRES/gpu=30,GRES/gpu:a100=30,GRES/shard=8", "", ["doubled_weight"]),
        ("CPU=8,Mem=1G,GRES/gpu=30,GRES/gpu:a100=30,GRES/shard=8", "PriorityFlags=MAX_TRES", []),
        ("CPU=8,Mem=1,GRES/gpu=60,GRES/shard=8", "", ["memory_suffix"]),
        ("CPU=0.3,Mem=0.05G,GRES/gpu=1,GRES/shard=0.1", "", ["truncation"]),
        ("CPU=1,GRES/gpu=60,GRES/shard=8", "", ["blocked_gpus"]),
    ],
)
def test_the_audit_finds_each_flaw_and_no_other(weights, more, rules, price):
    conf = CONF.replace(WEIGHTS, weights).replace("gpu:v100:4", "gpu:v100:4,shard:32") + more
    greedy = sacct_row(99_999, DAY, AllocTRES="cpu=32,gres/gpu:a100=1,gres/gpu=1,mem=4G,node=1", NodeList="a1")
    result = price([*site_log((0.6, 0.6, 0.6), days=2), greedy], conf=conf, days=2)
    assert [flaw["rule"] for flaw in result["audit"]] == rules


def test_lines_keep_a_sites_scale_and_discounts_and_price_parts_of_cards(tmp_path):
    (tmp_path / "conf").write_text(
        "NodeName=a1 CPUs=32 Gres=gpu:a100:4,shard:16\nNodeName=m1 CPUs=32 Gres=gpu:a100:1,gpu:2g.10gb:3\n"
        'NodeName=c1 CPUs=32\nPartitionName=cpu Nodes=c1 TRESBillingWeights="CPU=100"\n'
        'PartitionName=gpu Nodes=a1,m1 TRESBillingWeights="CPU=100,GRES/gpu=1000,License/x=5"\n'
        'PartitionName=spare Nodes=a1 TRESBillingWeights="CPU=50,GRES/gpu=500"\n'
        'PartitionName=tiny Nodes=a1 TRESBillingWeights="CPU=0,GRES/gpu=0"\n'
    )
    result = run_json("price", "--speedup", 70, "--cluster", tmp_path / "conf")
    assert [partition["proposed_weights"] for partition in result["partitions"]] == [
        "CPU=100",
        "CPU=100,License/x=5,GRES/gpu:2g.10gb=2000,GRES/gpu:a100=7000,GRES/shard=1750",
        "CPU=50,GRES/gpu=3500,GRES/shard=875",
        "CPU=0,GRES/gpu=0,GRES/shard=0",
    ]
    assert result["rates"][0]["current_su_per_gpu_hour"] == 10 and "gres/gpu:2g.10gb" in result["missing_tres"]


def test_the_report_has_the_price_and_anonymises_it(tmp_path):
    (tmp_path / "conf").write_text(CONF.replace("Name=gpu", "Name=secret").replace("Mem=0.25G", "Mem=0.25"))
    rows = [row | {"Partition": row["Partition"].replace("gpu", "secret")} for row in site_log((0.8, 0.3, 0.6))]
    options = (write_sacct(tmp_path / "log", rows), "--cluster", tmp_path / "conf", "--out", tmp_path / "r.html")
    pricing = run_json("report", *options, "--anonymize")["pricing"]
    assert verdicts(pricing) == ["raise", "lower"] and pricing["audit"]
    told = json.dumps(pricing) + (tmp_path / "r.html").read_text().partition("<script")[0]
    assert 'id="pricing"' in told and not any(name in told for name in ("secret", "chem", '"u1"', ">u1<"))
