"""fallow doctor"""

from fallow.cli.common.options import FormatOption, OutputFormat, Store
from fallow.cli.common.printing import print_notices, print_record
from fallow.cli.common.sampling import GresConf, HooksFolder, Node
from fallow.monitor.options import DEFAULT_HOOKS, MonitorOptions
from fallow.monitor.sampling.messages import SamplerOptions


def doctor(
    *,
    store: Store = None,
    form: FormatOption = OutputFormat.TABLE,
    node: Node = None,
    hooks: HooksFolder = DEFAULT_HOOKS,
    gres_conf: GresConf = None,
    sampler: SamplerOptions,
) -> None:
    """Say which probes, metrics and ways of attribution work on this machine, and how to mend the rest."""
    from fallow.api.doctor import check_machine
    from fallow.report.render.terminal import check_lines

    diagnosis = check_machine(store, MonitorOptions(node=node, hooks=hooks, gres_conf=gres_conf, sampler=sampler))
    print_record(diagnosis, form, check_lines(diagnosis.checks), "checks")
    print_notices(*diagnosis.notices)
