"""Options of the commands that sample GPUs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import seconds
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.probes.base import ProbeName, ProbeOptions

_in_sampling = partial(Option, rich_help_panel="Sampling")
_in_attribution = partial(Option, rich_help_panel="Telling whose a GPU is")
Node = Annotated[
    str | None, _in_attribution(metavar="NAME", help="Slurm's name for this node. Default: the host name.")
]
HooksFolder = Annotated[
    Path, _in_attribution("--hooks", metavar="DIR", help="Where the prolog and epilog leave their notes.")
]
GresConf = Annotated[Path | None, _in_attribution(metavar="FILE", help="Default: the gres.conf beside slurm.conf.")]


def sampling(
    interval: Annotated[str, _in_sampling(metavar="DURATION", help="From 100ms to 1s.")] = "100ms",
    probe: Annotated[ProbeName | None, _in_sampling(help="Use only this one. Default: the best for each GPU.")] = None,
    all_metrics: Annotated[
        bool, _in_sampling("--all-metrics", help="Read the costly metrics at every tick, not every 5 s.")
    ] = False,
    dcgm_address: Annotated[
        str, _in_sampling(metavar="ADDRESS", help="The DCGM host engine's HOST[:PORT] or socket.")
    ] = ProbeOptions().dcgm_address,
) -> SamplerOptions:
    return SamplerOptions(ProbeOptions(probe, all_metrics, dcgm_address), round(seconds(interval, "--interval") * 1000))
