"""How many replays a report and a search spend on each question."""

from dataclasses import dataclass

from fallow.recommend.evaluation.runner import TrialRunner

LONG_LOG_JOBS = 100_000


@dataclass(frozen=True)
class Effort:
    """`capacities` are the cluster sizes to show, as factors. `more_capacities` only serve to find equivalents."""

    searches: bool
    repeats: int
    capacities: tuple[float, ...]
    more_capacities: tuple[float, ...]
    plan_seeds: int
    textbook: bool = False

    def steering_repeats(self, runner: TrialRunner) -> int:
        """Repeats for the many replays that only guide the search. A long log has less noise, and needs fewer."""
        return max(1, min(3, 500_000 // runner.today.jobs.height)) if self.searches else 1

    def side_repeats(self, runner: TrialRunner) -> int:
        """Repeats for the scenarios that are only shown beside one that may win."""
        return self.repeats if self.searches else 1 + (runner.today.jobs.height <= LONG_LOG_JOBS)


QUICK = Effort(False, 6, (1.1, 0.9), (), 2)
THOROUGH = Effort(True, 10, (1.05, 1.1, 1.2), (1.02, 1.15, 1.3, 1.5, 2.0), 3)
