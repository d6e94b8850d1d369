"""The few changes that a report tries, and with which a search begins."""

from fallow.replay.changes.backfill import BackfillWindow, Reservations
from fallow.replay.changes.base import Sizing
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.fair_share import FairShareWeight, has_shares
from fallow.replay.changes.head_start import HeadStart, below_max_age, tie_breaking
from fallow.replay.changes.overriding import outranked
from fallow.replay.changes.priority import with_age

_MOST = 6


def shortlist(sizing: Sizing) -> list[ChangeSet]:
    """The changes that most often win a full search. Of those that override the site's priorities, only one."""
    earlier, has_backfill = sizing.earlier, not Reservations.obstacle(sizing)
    short, middle, long = (below_max_age(earlier, *sizing.spans(factor)) for factor in (0.3, 0.7, 1.5))
    usual = [ChangeSet(HeadStart(short, "learned"))]
    if has_shares(earlier) and not with_age(earlier.scheduling).weight_fair_share:
        usual.append(ChangeSet(HeadStart(short, "learned"), FairShareWeight(long)))
    usual.append(ChangeSet(HeadStart(middle)))
    if has_backfill:
        usual += [ChangeSet(HeadStart(seconds, "learned"), Reservations(2)) for seconds in (middle, long)]
    usual = [] if HeadStart.obstacle(sizing) else usual
    overriding = [change for change in usual if outranked(change, earlier)]
    changes = [*(change for change in usual if change not in overriding), *overriding[:1]]
    if has_backfill:
        changes.append(ChangeSet(Reservations(1)))
    if overriding:
        changes += [ChangeSet(HeadStart(seconds, "learned")) for seconds in tie_breaking(earlier)]
    if (overriding or not usual) and has_backfill:
        changes += map(ChangeSet, (Reservations(4), *BackfillWindow.options(sizing)[:1]))
    return list(dict.fromkeys(changes))[:_MOST]
