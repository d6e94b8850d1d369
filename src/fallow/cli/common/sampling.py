"""Options of the commands that sample GPUs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import seconds
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.probes.base import ProbeName, ProbeOptions

_SAMPLING, _JOBS = "Sampling", "Telling whose a GPU is"
Node = Annotated[
    str | None,
    Option(metavar="NAME", help="Slurm's name for this node. Default: the host name.", rich_help_panel=_JOBS),
]
HooksFolder = Annotated[
    Path, Option("--hooks", metavar="DIR", help="Where the prolog and epilog leave their notes.", rich_help_panel=_JOBS)
]
GresConf = Annotated[
    Path | None, Option(metavar="FILE", help="Default: the gres.conf beside slurm.conf.", rich_help_panel=_JOBS)
]


def sampling(
    interval: Annotated[str, Option(metavar="DURATION", help="From 100ms to 1s.", rich_help_panel=_SAMPLING)] = "100ms",
    probe: Annotated[
        ProbeName | None, Option(help="Use only this one. Default: the best for each card.", rich_help_panel=_SAMPLING)
    ] = None,
    all_metrics: Annotated[
        bool,
        Option(
            "--all-metrics", help="Read the costly metrics at every tick, not every 5 s.", rich_help_panel=_SAMPLING
        ),
    ] = False,
    dcgm_address: Annotated[
        str, Option(metavar="ADDRESS", help="The DCGM host engine's HOST[:PORT] or socket.", rich_help_panel=_SAMPLING)
    ] = ProbeOptions().dcgm_address,
) -> SamplerOptions:
    return SamplerOptions(ProbeOptions(probe, all_metrics, dcgm_address), round(seconds(interval, "--interval") * 1000))
