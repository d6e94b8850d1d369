"""The text of the submit module, and the lines that call it."""

import re
from collections.abc import Mapping
from importlib.resources import files

from fallow.model.cluster import by_kind
from fallow.replay.scenario import Scenario
from fallow.slurm.hostlist import fold_hosts

# These lines wrap the site's own slurm_job_submit, so the module sees each job after the site's rules.
HOOK = (
    'local fallow_loaded, fallow = pcall(dofile, "/etc/slurm/fallow.lua")',
    'if fallow_loaded and type(fallow) == "table" then slurm_job_submit = fallow.after(slurm_job_submit) end',
)
# The module's settings by name, each with its value and a comment.
Settings = Mapping[str, tuple[object, str]]


def module_text(scenario: Scenario, partitions: tuple[str, ...], more: Settings | None = None) -> str:
    rule, cluster = scenario.submit, scenario.cluster
    values: dict[str, tuple[object, str]] = {"predictor": (rule.predictor, "limit, last-two or learned")}
    if rule.head_start:
        values["head_start"] = rule.head_start, "priority points for the smallest job"
        values["large_s"] = rule.large_s, "share of the cluster x expected seconds at which none are left"
        totals = {"gpus": cluster.whole_gpus or None, "cpus": cluster.total("cpus")}
        totals = totals if any(totals.values()) else {"nodes": cluster.total("nodes")}
        values |= {name: (total, "in the cluster") for name, total in totals.items() if total}
    if rule.short_nodes:
        kinds = ([node.name for node in nodes] for nodes in by_kind(cluster.nodes))
        pools = [
            {"nodes": fold_hosts(pool), "alike": fold_hosts(set(names) - pool)}
            for names in kinds
            if (pool := set(names) & set(rule.short_nodes))
        ]
        memory = (node.mem_mib for node in cluster.nodes if node.name in rule.short_nodes and node.mem_mib)
        values["short_pools"] = pools, "`nodes` are kept for short jobs while any that are `alike` remain"
        values["short_s"] = rule.short_s, "one-node jobs with a longer limit stay off them"
        values["node_cpus"] = rule.node_cpus, "a job with more may need several nodes"
        values["node_gpus"] = rule.node_gpus, "likewise"
        values["node_mib"] = min(memory, default=None), "likewise"
    if partitions := partitions or rule.partitions:
        values["partitions"] = ",".join(partitions), "other partitions' jobs are left alone; totals are for these"
    lines = (
        f"  {f'{name} = {_lua(value)},':<27} -- {remark}\n"
        for name, (value, remark) in {**values, **(more or {})}.items()
    )
    template = files("fallow.recommend").joinpath("templates/fallow.lua").read_text()
    return template.replace("--SETTINGS\n", "".join(lines))


def _lua(value: object) -> str:
    match value:
        case str():
            escaped = re.sub(rb"[^A-Za-z0-9,._\[\]-]", lambda byte: b"\\%03d" % byte[0][0], value.encode())
            return f'"{escaped.decode()}"'
        case bool():
            return str(value).lower()
        case dict():
            return "{" + ", ".join(f"{key} = {_lua(item)}" for key, item in value.items() if item is not None) + "}"
        case list():
            return "{\n" + "".join(f"    {_lua(item)},\n" for item in value) + "  }"
    return "nil" if value is None else repr(value)
