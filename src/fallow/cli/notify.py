"""fallow notify"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fallow.cli.common.options import FormatOption, OutputFormat, Sources, Store, with_store
from fallow.cli.common.printing import print_notices, print_record
from fallow.model.options import ClusterOptions, Filter, ReadOptions


def notify(
    sources: Sources = None,
    *,
    store: Store = None,
    send: Annotated[bool, Option("--send", help="Really mail, and cancel if the settings say so.")] = False,
    state: Annotated[
        Path | None,
        Option("--state-file", metavar="FILE", help="The record of who was told what. Default: one in the store."),
    ] = None,
    write_templates: Annotated[
        Path | None, Option(metavar="DIR", help="Only write the mails' templates there, for editing.")
    ] = None,
    form: FormatOption = OutputFormat.TABLE,
    described: ClusterOptions,
    where: Filter,
    reading: ReadOptions,
) -> None:
    """Mail users about their wasteful jobs, and warn of idle ones. Without --send, only show what would be done."""
    from fallow.api.notify import notify_users, write_mail_templates
    from fallow.report.render.output import as_record
    from fallow.report.render.terminal import mail_lines

    if write_templates:
        written = write_mail_templates(write_templates)
        print(f"Wrote {len(written)} templates to {write_templates}. Name that folder as templates under [notify].")
        return
    result = notify_users(
        with_store(sources, store), send=send, state=state, cluster=described, where=where, reading=reading
    )
    print_notices(*result.notices)
    record = as_record(result)
    print_record(record, form, mail_lines(record), "mails")
    if result.failed:
        raise Exit(1)
