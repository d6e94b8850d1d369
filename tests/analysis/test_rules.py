"""What holds for every rule."""

from pathlib import Path

import polars as pl

from fallow.analysis.findings import rules
from fallow.analysis.findings.facts import run_facts
from fallow.analysis.samples.measured import Measured
from fallow.config import Thresholds
from fallow.model.jobs.history import History
from fallow.model.samples.usage import PERIODS, USAGE


def test_each_file_has_one_rule_with_a_name_and_an_order_of_its_own():
    files = [path.stem for path in Path(rules.__file__).parent.glob("[a-z]*.py")]
    assert sorted(rule.__module__.rpartition(".")[2] for rule in rules.RULES) == sorted(files)
    assert len({rule.name for rule in rules.RULES}) == len({rule.order for rule in rules.RULES}) == len(files)


def test_each_rule_is_described_and_its_facts_are_columns():
    measured = Measured.matched(pl.DataFrame(schema=USAGE), pl.DataFrame(schema=PERIODS), History().jobs)
    columns = set(run_facts(History().jobs, measured, None, Thresholds()).columns)
    for rule in rules.RULES:
        assert rule.title and rule.remedy and set(rule.__struct_fields__) <= columns, rule.name
