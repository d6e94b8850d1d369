"""An MPI profile in words, and for the terminal."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

import polars as pl

from fallow.model.units import HOUR, counted
from fallow.mpi.call_sites import short_name
from fallow.mpi.guests import FAILURES
from fallow.mpi.imbalance import NONE_BELOW_PCT, SIGNIFICANT, Stragglers
from fallow.mpi.profile import SHORTEST_RECLAIMED_S, MpiProfile
from fallow.mpi.reclaimed import Reclaimed
from fallow.report.render.figures import UNKNOWN, Answer, core_time, percent, span
from fallow.report.render.output import frame_table
from fallow.report.render.terminal import answer_lines, wrapped
from fallow.system.text import printable

_SHOWN_SITES, _SHOWN_RANKS, _NAMED = 5, 4, 8
_SHOWN_TASKS = 10
_WORTH_A_MENTION = 0.05
POP_LABELS = {
    "parallel_pct": "Parallel efficiency",
    "load_balance_pct": "Load balance",
    "communication_pct": "Communication",
    "serialisation_pct": "Serialisation",
    "transfer_pct": "Transfer",
}
c = pl.col


def launch_line(profile: MpiProfile) -> str:
    return printable(shlex.join(profile.command))


def circumstances(profile: MpiProfile) -> str:
    where = f"{counted(profile.ranks, 'rank')} on {counted(profile.nodes, 'node')}"
    parts = [where, span(profile.run_s), counted(profile.calls, "call"), profile.library]
    return printable(" · ".join([*parts, *["partial"] * (not profile.complete)]))


def answers(profile: MpiProfile) -> list[Answer]:
    """For a launch that is stuck, nothing else matters."""
    if profile.stuck.height:
        return [_stuck(profile.stuck)]
    waiting = Answer(
        "How much time is waiting?",
        percent(profile.wait_pct),
        f"{percent(profile.wait_pct)} of the ranks' time went to waiting for other ranks, and "
        f"{percent(profile.transfer_pct)} to transferring data.",
        "measured",
    )
    last = [_gained(profile.reclaimed), _cost(profile.reclaimed)] if profile.reclaimed else [_prospect(profile)]
    return [waiting, _imbalance(profile), *last]


def _stuck(stuck: pl.DataFrame) -> Answer:
    places = stuck.group_by("call", "site", "function", "is_caller", maintain_order=True).agg("rank").to_dicts()
    each = "; ".join(f"{_named('rank', row['rank'])} in {row['call']} at {site_name(row)}" for row in places[:_NAMED])
    more = f"; and others at {len(places) - _NAMED:,} more places" * (len(places) > _NAMED)
    text = f"No rank has left its call for {span(min(stuck['stuck_s']))} or more: {printable(each)}{more}."
    advice = "Look for a message that is never sent, or a collective that some ranks skip."
    before = "The other figures cover only the time before it got stuck."
    return Answer("Why does it not end?", "Stuck", f"{text} {advice}", "measured", before)


def _prospect(profile: MpiProfile) -> Answer:
    question, figure = "How much could be reclaimed?", percent(profile.reclaimable_pct)
    text = f"{figure} of the time is in waits that last {span(SHORTEST_RECLAIMED_S)} or more and can be slept through."
    if profile.expected_gain_pct < 1:
        return Answer(question, figure, f"{text} That is too little to reclaim.", "measured")
    gain = (
        f"Assuming the benchmarks' yield, reclaiming would give other work "
        f"{percent(profile.expected_gain_pct)}: {core_time(profile.expected_gain_core_hours)} in a run like this."
    )
    return Answer(question, figure, text, "measured", gain)


def _imbalance(profile: MpiProfile) -> Answer:
    question, late = "Who is late?", profile.stragglers
    if not late:
        text = f"Imbalance: none. Waits of 10 µs or more take under {NONE_BELOW_PCT}% of the time."
        return Answer(question, "Nobody", "There is only one rank." if profile.ranks == 1 else text, "measured")
    if profile.imbalance == "moving":
        text = (
            "Imbalance: moving. Different ranks are late at different times, or take turns, so a fixed shift of work "
            "would cure little. Synchronise less often, balance as the program runs, or reclaim the waits."
        )
        return Answer(question, "It moves", text, "measured", _evidence(late))
    if late.nodes:
        figure, remedy = _named("node", late.nodes), "Look for slow hardware or other load there, or leave it out."
    else:
        figure, remedy = _named("rank", late.ranks), "Move work from there to the other ranks, or check the binding."
    text = f"Imbalance: fixed. The others keep waiting for {figure}. {remedy}"
    return Answer(question, figure[0].upper() + figure[1:], text, "measured", _evidence(late))


def _named(noun: str, names: Sequence[object]) -> str:
    listed = ", ".join(printable(str(name)) for name in names[:_NAMED])
    return f"{noun}{'s' * (len(names) > 1)} {listed}" + (f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else "")


def _evidence(late: Stragglers) -> str:
    totals = f"The ranks' totals explain {percent(late.fixed_share_pct)} of the waiting."
    rounds = counted(late.rounds, late.rounds_are.removesuffix("s"))
    if late.p_value is None:
        return f"{totals} There were too few long waits to test whether that is chance."
    rounds += " with the most waiting" * (late.rounds_are == "collectives")
    verdict = "is more uneven than chance" if late.p_value <= SIGNIFICANT else "could be chance"
    chance = "p < 0.001" if late.p_value < 0.001 else f"p = {late.p_value:.2g}"
    return f"{totals} Who was last in the {rounds} {verdict} (chi-squared test, {chance})."


def _gained(reclaimed: Reclaimed) -> Answer:
    slept = f"The ranks slept through {percent(reclaimed.slept_pct)} of their waiting: {span(reclaimed.slept_s)}."
    if reclaimed.guest_cpu_s is None:
        return Answer("What was gained?", percent(reclaimed.slept_pct), f"{slept} No guest ran.", "measured")
    text = f"Guests got {_core_time(reclaimed.guest_cpu_s)}."
    if lost_s := reclaimed.lost_cpu_s or 0:
        text += f" Of that, {span(lost_s)} is no gain: it went to tasks that were interrupted and will start afresh."
    figure = _core_time(reclaimed.guest_cpu_s - lost_s)
    if (net_s := reclaimed.net_gain_core_s) is not None:
        net = f"the net gain is at least {_core_time(net_s)}" if net_s > 0 else "a net gain is not certain"
        text += f" After the most that the slowdown can have cost, {net}."
        figure = f"{_core_time(net_s)} net" if net_s > 0 else "No certain gain"
    if (reclaimed.slept_alone_s or 0) > _WORTH_A_MENTION * reclaimed.slept_s:
        slept += f" For {span(reclaimed.slept_alone_s)} of that, no guest was ready, or other threads computed."
    outcomes = " ".join(filter(None, [_outcomes(reclaimed.guests, "guest"), _outcomes(reclaimed.tasks, "task")]))
    where = f"{outcomes} Their output is in {printable(reclaimed.logs or '')}".strip()
    return Answer("What was gained?", figure, f"{text} {slept}", "measured", where)


def _core_time(seconds: float) -> str:
    return core_time(seconds / HOUR)


def _outcomes(results: pl.DataFrame, noun: str) -> str:
    cut = "interrupted" if noun == "task" else "still running at the end"
    kinds = {"done": "done", **dict.fromkeys(FAILURES, "failed"), "interrupted": cut}
    kinds["crowded_out"] = cut if noun == "task" else "failed"
    counts = Counter(kinds.get(each, "not started") for each in results["outcome"])
    parts = [f"{counts[kind]:,} {kind}" for kind in ("done", "failed", cut, "not started") if counts[kind]]
    so_far = ", in all calls so far" * (noun == "task")
    return f"Of {counted(results.height, noun)}{so_far}: {', '.join(parts)}." if parts else ""


def _cost(reclaimed: Reclaimed) -> Answer:
    question = "What did it cost?"
    direct = f"Late waking took {percent(reclaimed.late_wake_pct)} of the ranks' time"
    taken = f", and guests kept them from their cores for {percent(reclaimed.taken_pct)}."
    direct += "." if reclaimed.taken_pct is None else taken
    if reclaimed.slowdown_bound_pct is None:
        return Answer(question, UNKNOWN, "The sleep strategy does not measure the slowdown, or limit it.", None, direct)
    direct += f" To measure and limit the cost, guests were kept out of {percent(reclaimed.throttled_pct)} of the run."
    # Rounded up, as it is a bound.
    bound = f"{math.ceil(10 * reclaimed.slowdown_bound_pct) / 10:g}%"
    text = f"With 97.5% confidence, the program ran at most {bound} longer. The budget was {reclaimed.budget_pct:g}%."
    if reclaimed.slowdown_pct is not None and reclaimed.slowdown_range_pct:
        low, high = map(_signed, reclaimed.slowdown_range_pct)
        text += (
            f" Judged by moments in which the ranks spun as usual, sleeping and guests changed its run time by "
            f"{_signed(reclaimed.slowdown_pct)} (95% interval {low} to {high})."
        )
    else:
        text += " The bound is loose, because the run was too short or too uneven to measure the slowdown itself."
    return Answer(question, f"At most {bound}", text, "measured", direct)


def _signed(pct: float) -> str:
    return f"{round(pct, 1) + 0:+.1f}%".replace("-", "−")


def site_name(row: dict[str, object]) -> str:
    function = short_name(str(row["function"] or ""))
    return f"{row['site']} {'under' if row['is_caller'] else 'in'} {function}" if function else str(row["site"])


def mpi_summary(profile: MpiProfile) -> str:
    lines = ["", wrapped(f"MPI profile: {circumstances(profile)}"), ""]
    found = answers(profile)
    lines += map(answer_lines, found[:2])
    worst = profile.by_site.head(_SHOWN_SITES).to_dicts()
    sites = [(row["call"], f"{row['calls']:,}", *_times(row), site_name(row)) for row in worst]
    lines.append(_table(sites, ("call", "calls", "waiting", "share", "transfer", "site")))
    ranks = profile.by_rank.sort("wait_pct", "rank")
    if is_cut := ranks.height > 2 * _SHOWN_RANKS:
        ranks = pl.concat([ranks.head(_SHOWN_RANKS), ranks.tail(_SHOWN_RANKS)])
    rows = [(str(row["rank"]), percent(row["last_pct"]), *_times(row), row["node"]) for row in ranks.to_dicts()]
    lines += ["The ranks that wait least and most"] * is_cut
    lines.append(_table(rows, ("rank", "came last", "waiting", "share", "transfer", "node")))
    pop = ", ".join(f"{label.lower()} {percent(getattr(profile.pop, name))}" for name, label in POP_LABELS.items())
    lines += [wrapped(f"POP: {pop}.") + "\n", *map(answer_lines, found[2:])]
    if profile.reclaimed and profile.reclaimed.tasks.height:
        lines.append(_task_lines(profile.reclaimed.tasks))
    return "\n".join(lines)


def _task_lines(tasks: pl.DataFrame) -> str:
    """Those that are not done come first."""
    shown = tasks.sort(c("outcome") == "done", "line").head(_SHOWN_TASKS).to_dicts()
    rows = [(t["outcome"].replace("_", " "), str(t["line"]), span(t["cpu_s"]), t["command"][:60]) for t in shown]
    more = f"  and {tasks.height - len(rows):,} more, in the JSON\n" * (tasks.height > len(rows))
    return _table(rows, ("task", "line", "core time", "command")) + more


def _times(row: dict[str, float]) -> tuple[str, str, str]:
    return span(row["wait_s"]), percent(row["wait_pct"]), span(row["transfer_s"])


def _table(rows: Sequence[tuple[str, ...]], names: tuple[str, ...]) -> str:
    table = pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")
    return "".join(f"  {line}" for line in frame_table(table, right=names[1:-1]))
