"""Types of GPU taken out of the cluster."""

from dataclasses import dataclass

from fallow.replay.changes.add_gpus import AddGpus, MoreGpus
from fallow.replay.changes.base import Change
from fallow.replay.scenario import Scenario


@dataclass(frozen=True)
class RetireTypes(Change):
    """Takes out the nodes that have these types. Jobs that `MoveJobs` has not taken elsewhere may no longer fit."""

    gpu_types: tuple[str, ...]

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        gone = {name: -sum(node.gres.get(name, 0) for node in scenario.cluster.nodes) for name in self.gpu_types}
        if not scenario.cluster.whole_gpus + sum(gone.values()):
            return scenario.with_jobs(scenario.jobs.clear())
        return AddGpus(tuple(MoreGpus(*pair) for pair in gone.items())).apply(scenario, earlier)
