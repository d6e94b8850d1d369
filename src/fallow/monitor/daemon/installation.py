"""The files that put the monitor on a node."""

import grp
import json
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from fallow.monitor.daemon.dashboard import dashboard
from fallow.monitor.options import MonitorOptions

HOOK, UNIT, DASHBOARD = "fallow-hook", "fallow-monitor.service", "grafana-dashboard.json"
_GPU_GROUPS = ("render", "video")
_SERVICE_SPOOL = Path("/var/lib/fallow/spool")


def installation_files(store: Path, options: MonitorOptions) -> dict[str, str]:
    templates = files("fallow.monitor") / "templates"
    hook, unit = ((templates / name).read_text() for name in (HOOK, UNIT))
    arguments = _arguments(replace(options, spool=options.spool or _SERVICE_SPOOL))
    command = [sys.executable, "-P", "-m", "fallow", "monitor", f"--store={store}", *arguments]
    return {
        UNIT: unit.replace("@GROUPS@", " ".join(_existing(_GPU_GROUPS))).replace(
            "@COMMAND@", " ".join(map(for_systemd, command))
        ),
        HOOK: hook.replace("@HOOKS@", shlex.quote(str(options.hooks.absolute()))),
        DASHBOARD: json.dumps(dashboard(), indent=2) + "\n",
    }


def _existing(groups: tuple[str, ...]) -> Iterator[str]:
    """systemd does not start a unit that names a group which the machine lacks."""
    for name in groups:
        with suppress(KeyError):
            yield grp.getgrnam(name).gr_name


def _arguments(options: MonitorOptions) -> list[str]:
    """The flags for what differs from the defaults."""
    given, usual = _flags(options), _flags(MonitorOptions())
    changed = {flag: value for flag, value in given.items() if value != usual[flag]}
    return [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in changed.items()]


def _flags(options: MonitorOptions) -> dict[str, object]:
    keeping, probes = options.keeping, options.sampler.probes
    return {
        "node": options.node,
        "cluster-name": options.cluster_name,
        "spool": options.spool and options.spool.absolute(),
        "spool-size": f"{options.spool_mib}M",
        "flush": f"{options.flush_s:.0f}s",
        "keep": f"{keeping.raw_s:.0f}s",
        "keep-size": None if keeping.raw_mib is None else f"{keeping.raw_mib:.0f}M",
        "readable-by": keeping.readers,
        "listen": options.listen or "off",
        "hooks": options.hooks.absolute(),
        "gres-conf": options.gres_conf and options.gres_conf.absolute(),
        "interval": f"{options.sampler.interval_ms}ms",
        "probe": probes.probe,
        "all-metrics": probes.all_metrics,
        "dcgm-address": probes.dcgm_address,
    }


def for_systemd(word: str) -> str:
    if re.fullmatch(r"[\w./:=-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return f'"{escaped.replace("%", "%%").replace("$", "$$")}"'
