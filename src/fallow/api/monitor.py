"""The node daemon. Nothing here may load Polars."""

from pathlib import Path

import msgspec

from fallow.config import load_settings
from fallow.model.errors import InputError, attempting
from fallow.monitor.daemon.installation import HOOK, installation_files
from fallow.monitor.daemon.service import Daemon
from fallow.monitor.options import MonitorOptions, this_node
from fallow.monitor.sampling.supervisor import python_command
from fallow.store.clusters import cluster_folder
from fallow.system.access import PUBLIC
from fallow.system.files import replacing


def run_monitor(store: Path | str | None = None, options: MonitorOptions | None = None) -> None:
    """Sample this node into a store until SIGTERM or SIGINT. Call it from the main thread."""
    # Resolving the path would touch the shared file system.
    folder, options = load_settings().store_folder(store).absolute(), options or MonitorOptions()
    spool = options.spool_folder().absolute()
    if spool.is_relative_to(folder):
        raise InputError(f"the spool must be on a local disk, outside the store {folder}.")
    node = options.node or this_node(), msgspec.json.encode(options.keeping).decode()
    writer = python_command("fallow.ingest.writer", str(spool), str(folder), *node, options.cluster_name or "")
    publisher = python_command("fallow.store.state_writer", str(cluster_folder(folder, options.cluster_name)), *node)
    Daemon(folder, options, writer, publisher).run()


def write_monitor_setup(
    folder: Path | str, store: Path | str | None = None, options: MonitorOptions | None = None
) -> list[Path]:
    """Write a systemd unit that runs the monitor with these options, Slurm's hook, and a Grafana dashboard."""
    files = installation_files(load_settings().store_folder(store).absolute(), options or MonitorOptions())
    with attempting(f"make the folder {folder}"):
        Path(folder).mkdir(exist_ok=True)
    for name, text in files.items():
        with replacing(Path(folder, name), PUBLIC) as stream:
            stream.write(text.encode(errors="surrogateescape"))
    Path(folder, HOOK).chmod(0o755)
    return [Path(folder, name) for name in files]
