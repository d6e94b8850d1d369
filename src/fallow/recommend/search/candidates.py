"""Choosing changes on the earlier part of the log. Nothing here looks at the later part."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fallow.recommend.evaluation.outcome import Harm, Outcome, change_pct, harm
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.policy import PolicyChange, policy_change
from fallow.replay.changes.base import Change, Sizing, all_kinds
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.overriding import outranked

# A choice must keep well inside the limits on harm, because the later part will differ.
_ALLOWANCE = 0.7
# Each added change is one more thing to maintain, so it must cut the score to this fraction or less.
_STEP = 0.98
_MOST_STEPS = 7
_MOST_SET_APART = 3


@dataclass(frozen=True)
class Candidate:
    """`score` is the geometric mean of the mean wait and the slowdown, each over the baseline's. Lower is better.

    A change of `policy` is `set_apart` unless such changes may win.
    """

    change: ChangeSet
    score: float
    mean_wait_change_pct: float | None
    harm: Harm | None
    policy: PolicyChange | None = field(default=None, compare=False)
    set_apart: bool = False

    @property
    def may_win(self) -> bool:
        return not (self.harm or self.set_apart)


def rank(runner: TrialRunner, changes: Iterable[ChangeSet], repeats: int, task: str) -> list[Candidate]:
    """Replay and rank changes: best first, then those set apart, the harmful last. Unfinished ones are left out."""
    trials = {change: Trial(change, earlier=True).repeated(repeats) for change in changes}
    baseline = Trial(earlier=True).repeated(repeats)
    runner.run(task, baseline, *trials.values())
    before = runner.mean(baseline)
    outcomes = ((change, runner.mean(repeated)) for change, repeated in trials.items())
    return in_order(_judged(runner, change, before, after) for change, after in outcomes if before and after)


def in_order(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(dict.fromkeys(candidates), key=lambda found: (found.harm is not None, found.set_apart, found.score))


def search(runner: TrialRunner, sizing: Sizing, repeats: int, known: list[Candidate]) -> list[Candidate]:
    """Try each kind of change alone, then hill-climb, one kind at a time, from the best of those and of `known`."""
    levers = [options for kind in all_kinds() if not kind.obstacle(sizing) and (options := kind.options(sizing))]
    alone = rank(runner, (ChangeSet(option) for options in levers for option in options), repeats, "Trying each change")
    found, apart = [], []
    for options in levers:
        own = [candidate for candidate in alone if candidate.change.parts[0] in options]
        found += [candidate for candidate in own if not candidate.set_apart][:1]
        apart += [candidate for candidate in own if candidate.set_apart][:1]
    found += in_order(apart)[:_MOST_SET_APART]
    tried = in_order([*alone, *known])
    path = [candidate for candidate in tried[:1] if candidate.may_win]
    # Keep the best-scoring change even if it was refused: it shows what the limits on harm cost.
    found += sorted((candidate for candidate in tried if not candidate.set_apart), key=lambda found: found.score)[:1]
    while 0 < len(path) < _MOST_STEPS:
        moves = (change for options in levers for change in _moves(path[-1].change, options))
        moves = (change for change in moves if runner.allow_policy_change or not outranked(change, runner.earlier))
        ranked = rank(runner, moves, repeats, f"Combining changes, step {len(path)}")
        tried += ranked
        if not ranked or not ranked[0].may_win or ranked[0].score > _STEP * path[-1].score:
            break
        path.append(ranked[0])
    return in_order([*found, *path, *(_gentler(path[-1], tried) if path else ())])


def _moves(current: ChangeSet, options: Sequence[Change]) -> list[ChangeSet]:
    """`current` with each option in place of the one that it has of that kind, and with none."""
    moved = (*map(current.plus, options), current.without(type(options[0])))
    return [change for change in moved if change != current and change.parts]


def _gentler(best: Candidate, tried: list[Candidate]) -> list[Candidate]:
    """The best candidate at each of several shorter head starts, in case the later part vetoes `best`."""
    by_head_start = {
        candidate.change.head_start_s or 0: candidate for candidate in reversed(in_order(tried)) if candidate.may_win
    }
    shorter = sorted(
        (seconds for seconds in by_head_start if 0 < seconds < (best.change.head_start_s or 0)), reverse=True
    )
    return [by_head_start[seconds] for seconds in shorter[:1] + shorter[1::2]]


def _judged(runner: TrialRunner, change: ChangeSet, before: Outcome, after: Outcome) -> Candidate:
    old, new = before.stats, after.stats
    waits = (new.mean_wait_s + 1) / (old.mean_wait_s + 1)
    slowdowns = (new.mean_bounded_slowdown or 1) / (old.mean_bounded_slowdown or 1)
    gain = change_pct(old.mean_wait_s, new.mean_wait_s)
    policy = None if change.sharing else policy_change(change, runner.earlier, before, after)
    set_apart = runner.sets_apart(policy)
    return Candidate(change, math.sqrt(waits * slowdowns), gain, harm(before, after, _ALLOWANCE), policy, set_apart)
