"""Accounts' budgets in service units, from a small table."""

import csv
import re
from pathlib import Path

from fallow.formats.jobs.fields import plain
from fallow.formats.text.files import read_text
from fallow.formats.text.values import parse_number
from fallow.model.errors import InputError

_ACCOUNT = ("account", "project", "accountname", "name")
_BUDGET = ("budgetsu", "budget", "su", "sus", "allocation")


def read_budgets(path: Path) -> dict[str, float]:
    """Each account's budget. Lines above the header, other columns and a row of totals are ignored."""
    lines = read_text(path).split("\n")
    for first, delimiter in ((nth, delimiter) for nth in range(min(20, len(lines))) for delimiter in ",;\t|"):
        names = [plain(name) for name in lines[first].split(delimiter)]
        at = [next((names.index(name) for name in known if name in names), -1) for known in (_ACCOUNT, _BUDGET)]
        if -1 not in at:
            return _rows(lines, first + 1, delimiter, at, len(names), path)
    raise InputError(f"{path} has no header with the columns account and budget_su.")


def _rows(lines: list[str], start: int, delimiter: str, at: list[int], width: int, path: Path) -> dict[str, float]:
    budgets: dict[str, float] = {}
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        account, text = ([*cells, *[""] * width][nth].strip() for nth in at)
        where = f"{path}, line {start + reader.line_num}"
        if not (account or text) or account.lower() == "total" or account.startswith(("#", "```")):
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{where}: there are more cells than the header has. Quote a number that has a comma.")
        if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
            raise InputError(f"{where}: the point in {text!r} may part thousands or decimals. Leave it out.")
        if not account or (budget := _amount(text)) is None:
            raise InputError(f"{where}: the account {account!r} needs a budget of 0 or more, not {text!r}.")
        if budgets.setdefault(account, budget) != budget:
            raise InputError(f"{where}: the account {account!r} already has another budget.")
    if not budgets:
        raise InputError(f"{path} has no budgets below its header.")
    return budgets


def _amount(text: str) -> float | None:
    try:
        return parse_number(re.sub(r"(?i)\s*SUs?$", "", text))
    except ValueError:
        return None
