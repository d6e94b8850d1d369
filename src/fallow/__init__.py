"""Fallow finds the capacity that lies idle in a Slurm cluster and wins it back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fallow.analysis.job import JobStudy as JobStudy
    from fallow.analysis.watched import Watched as Watched
    from fallow.api.collect import Collected as Collected
    from fallow.api.collect import collect_history as collect_history
    from fallow.api.doctor import Diagnosis as Diagnosis
    from fallow.api.doctor import check_machine as check_machine
    from fallow.api.job import study_job as study_job
    from fallow.api.job import write_job_page as write_job_page
    from fallow.api.jobs import read_jobs as read_jobs
    from fallow.api.monitor import run_monitor as run_monitor
    from fallow.api.monitor import write_monitor_setup as write_monitor_setup
    from fallow.api.mpi import profile_mpi as profile_mpi
    from fallow.api.mpi import read_mpi_record as read_mpi_record
    from fallow.api.mpi import reclaim_mpi as reclaim_mpi
    from fallow.api.mpi import write_mpi_page as write_mpi_page
    from fallow.api.notify import Notified as Notified
    from fallow.api.notify import notify_users as notify_users
    from fallow.api.notify import write_mail_templates as write_mail_templates
    from fallow.api.pack import Calibration as Calibration
    from fallow.api.pack import calibrate_sharing as calibrate_sharing
    from fallow.api.pack import pack_commands as pack_commands
    from fallow.api.predict import Predicted as Predicted
    from fallow.api.predict import predict_run_times as predict_run_times
    from fallow.api.price import price_gpus as price_gpus
    from fallow.api.price import write_rationale as write_rationale
    from fallow.api.recommend import recommend_changes as recommend_changes
    from fallow.api.recommend import write_recommendation as write_recommendation
    from fallow.api.report import study_cluster as study_cluster
    from fallow.api.report import study_demo as study_demo
    from fallow.api.report import write_report as write_report
    from fallow.api.simulate import Simulation as Simulation
    from fallow.api.simulate import simulate_policy as simulate_policy
    from fallow.api.store import Imported as Imported
    from fallow.api.store import import_history as import_history
    from fallow.api.store import query_store as query_store
    from fallow.api.watch import summarise_recording as summarise_recording
    from fallow.api.watch import watch_command as watch_command
    from fallow.model.errors import FallowError as FallowError
    from fallow.model.errors import InputError as InputError
    from fallow.model.keeping import Keeping as Keeping
    from fallow.model.notices import Notice as Notice
    from fallow.model.options import ClusterOptions as ClusterOptions
    from fallow.model.options import Filter as Filter
    from fallow.model.options import ReadOptions as ReadOptions
    from fallow.model.options import SampleOptions as SampleOptions
    from fallow.model.options import SlurmOptions as SlurmOptions
    from fallow.model.options import WorkerOptions as WorkerOptions
    from fallow.monitor.options import MonitorOptions as MonitorOptions
    from fallow.mpi.options import MpiOptions as MpiOptions
    from fallow.mpi.options import ReclaimOptions as ReclaimOptions
    from fallow.mpi.profile import MpiProfile as MpiProfile
    from fallow.pack.results import Packed as Packed
    from fallow.pack.sweep import PackOptions as PackOptions
    from fallow.pricing.advice import Pricing as Pricing
    from fallow.pricing.benchmark import Timing as Timing
    from fallow.pricing.benchmark import time_benchmark as time_benchmark
    from fallow.pricing.options import PriceOptions as PriceOptions
    from fallow.pricing.options import Speedup as Speedup
    from fallow.recommend.advice import Recommendation as Recommendation
    from fallow.recommend.study import Study as Study
    from fallow.replay.policies import Policy as Policy
    from fallow.replay.sharing.plan import SharingPlan as SharingPlan

__version__ = "0.1.0"

# Exports load on first use, so that `fallow --help` and the node daemon need neither Polars nor NumPy.
# Functions are named verb_noun, so that none is hidden by a package named for its command.
_HOMES = {
    "Collected": "api.collect",
    "collect_history": "api.collect",
    "read_jobs": "api.jobs",
    "study_cluster": "api.report",
    "study_demo": "api.report",
    "write_report": "api.report",
    "Simulation": "api.simulate",
    "simulate_policy": "api.simulate",
    "Imported": "api.store",
    "import_history": "api.store",
    "query_store": "api.store",
    "FallowError": "model.errors",
    "InputError": "model.errors",
    "Notice": "model.notices",
    "ClusterOptions": "model.options",
    "Filter": "model.options",
    "ReadOptions": "model.options",
    "WorkerOptions": "model.options",
    "Study": "recommend.study",
    "Predicted": "api.predict",
    "predict_run_times": "api.predict",
    "recommend_changes": "api.recommend",
    "write_recommendation": "api.recommend",
    "SlurmOptions": "model.options",
    "Recommendation": "recommend.advice",
    "Policy": "replay.policies",
    "SharingPlan": "replay.sharing.plan",
    "run_monitor": "api.monitor",
    "write_monitor_setup": "api.monitor",
    "watch_command": "api.watch",
    "summarise_recording": "api.watch",
    "check_machine": "api.doctor",
    "Diagnosis": "api.doctor",
    "Watched": "analysis.watched",
    "MonitorOptions": "monitor.options",
    "Keeping": "model.keeping",
    "SampleOptions": "model.options",
    "JobStudy": "analysis.job",
    "study_job": "api.job",
    "write_job_page": "api.job",
    "Notified": "api.notify",
    "notify_users": "api.notify",
    "write_mail_templates": "api.notify",
    "pack_commands": "api.pack",
    "Packed": "pack.results",
    "PackOptions": "pack.sweep",
    "calibrate_sharing": "api.pack",
    "Calibration": "api.pack",
    "price_gpus": "api.price",
    "write_rationale": "api.price",
    "time_benchmark": "pricing.benchmark",
    "Timing": "pricing.benchmark",
    "Pricing": "pricing.advice",
    "PriceOptions": "pricing.options",
    "Speedup": "pricing.options",
    "profile_mpi": "api.mpi",
    "reclaim_mpi": "api.mpi",
    "read_mpi_record": "api.mpi",
    "write_mpi_page": "api.mpi",
    "MpiOptions": "mpi.options",
    "ReclaimOptions": "mpi.options",
    "MpiProfile": "mpi.profile",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fallow' has no attribute {name!r}")
    return getattr(import_module(f"fallow.{_HOMES[name]}"), name)
