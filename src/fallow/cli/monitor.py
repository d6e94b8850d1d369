"""fallow monitor"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import Store, mebibytes, seconds
from fallow.cli.common.sampling import GresConf, HooksFolder, Node
from fallow.model.errors import InputError
from fallow.model.samples.retention import Keeping, Readers
from fallow.monitor.options import DEFAULT_HOOKS, DEFAULT_LISTEN, MonitorOptions
from fallow.monitor.sampling.messages import SamplerOptions


def monitor(
    *,
    store: Store = None,
    spool: Annotated[
        Path | None,
        Option(metavar="DIR", help="A folder on a local disk. Default: under /var/lib for root, else /var/tmp."),
    ] = None,
    spool_size: Annotated[str, Option(metavar="SIZE", help="Past this, the oldest waiting samples go.")] = "1G",
    flush: Annotated[str, Option(metavar="DURATION", help="How often the spool is written to the store.")] = "15m",
    keep: Annotated[
        str, Option(metavar="DURATION", help="How long raw samples stay. Summaries stay for ever.")
    ] = "14d",
    keep_size: Annotated[str | None, Option(metavar="SIZE", help="The most raw samples to keep for this node.")] = None,
    readable_by: Annotated[Readers, Option(help="Who may read this node's files in the store.")] = "group",
    listen: Annotated[str, Option(metavar="HOST:PORT", help="The Prometheus endpoint, or off.")] = DEFAULT_LISTEN,
    write_setup: Annotated[
        Path | None,
        Option(metavar="DIR", help="Do not run. Write a systemd unit with these options, the prolog and a dashboard."),
    ] = None,
    node: Node = None,
    cluster_name: Annotated[
        str | None, Option(metavar="NAME", help="This node's cluster, if several share the store.")
    ] = None,
    hooks: HooksFolder = DEFAULT_HOOKS,
    gres_conf: GresConf = None,
    sampler: SamplerOptions,
) -> None:
    """Sample this node's GPUs ten times a second, with the job that holds each, into a store."""
    from fallow.api.monitor import run_monitor, write_monitor_setup

    # As Slurm reads it, `--keep 14` would be 14 minutes.
    amounts = (
        ("keep", keep, "14d"),
        ("keep-size", keep_size, "2G"),
        ("spool-size", spool_size, "1G"),
        ("flush", flush, "15m"),
    )
    for flag, text, example in amounts:
        if text and text.strip("0").isdecimal():
            raise InputError(f"--{flag} {text} needs a unit, as in {example}.")
    options = MonitorOptions(
        node=node,
        spool=spool,
        spool_mib=mebibytes(spool_size, "--spool-size"),
        flush_s=seconds(flush, "--flush"),
        keeping=Keeping(
            seconds(keep, "--keep"), mebibytes(keep_size, "--keep-size") if keep_size else None, readable_by
        ),
        listen=None if listen.lower() == "off" else listen,
        hooks=hooks,
        gres_conf=gres_conf,
        sampler=sampler,
        cluster_name=cluster_name,
    )
    if write_setup:
        print(*write_monitor_setup(write_setup, store, options), sep="\n")
        return
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    run_monitor(store, options)
