"""Fallow finds the capacity that lies idle in a Slurm cluster and wins it back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fallow.api.collect import collect as collect
    from fallow.api.jobs import jobs as jobs
    from fallow.api.report import demo_study as demo_study
    from fallow.api.report import study as study
    from fallow.api.report import write_report as write_report
    from fallow.api.simulate import simulate as simulate
    from fallow.api.store import import_history as import_history
    from fallow.api.store import sql as sql
    from fallow.model.errors import FallowError as FallowError
    from fallow.model.errors import InputError as InputError
    from fallow.model.options import ClusterOptions as ClusterOptions
    from fallow.model.options import Filter as Filter
    from fallow.model.options import ReadOptions as ReadOptions
    from fallow.replay.policies import Policy as Policy

__version__ = "0.1.0"

# Exports load on first use, so that `fallow --help` and the node daemon need neither Polars nor NumPy.
_HOMES = {
    "ClusterOptions": "model.options",
    "FallowError": "model.errors",
    "Filter": "model.options",
    "InputError": "model.errors",
    "Policy": "replay.policies",
    "ReadOptions": "model.options",
    "collect": "api.collect",
    "demo_study": "api.report",
    "import_history": "api.store",
    "jobs": "api.jobs",
    "simulate": "api.simulate",
    "sql": "api.store",
    "study": "api.report",
    "write_report": "api.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fallow' has no attribute {name!r}")
    return getattr(import_module(f"fallow.{_HOMES[name]}"), name)
