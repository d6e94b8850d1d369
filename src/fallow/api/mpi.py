"""Profiling an MPI launch, and reclaiming its waits. Polars loads only when the launch has ended."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fallow.config import load_settings
from fallow.model.errors import FallowError, InputError
from fallow.model.notices import Notice
from fallow.model.units import counted
from fallow.monitor.watch.command import Command
from fallow.mpi.guests import Guests, end_guests, read_accounts, read_tasks
from fallow.mpi.launch import Launch, latest_leftover, read_facts
from fallow.mpi.options import MpiOptions, ReclaimOptions
from fallow.store.mpi import add_summary, check_takes_summaries
from fallow.system.files import write_text
from fallow.system.shell import variables_of

if TYPE_CHECKING:
    from fallow.mpi.profile import MpiProfile


class MpiRun:
    """Runs an MPI launch, and then builds its profile. Input is checked before the launch starts."""

    def __init__(
        self,
        command: Sequence[str],
        options: MpiOptions,
        reclaim: ReclaimOptions | None,
        environment: Mapping[bytes, bytes],
    ) -> None:
        if isinstance(command, str) or not command:
            raise InputError('the launch is a list of words, such as ["mpirun", "-n", "4", "./solver"].')
        self._words = [os.fspath(word) for word in command]
        self._variables = variables_of(environment)
        self._named_store, self._store = bool(options.store), options.store or load_settings().store
        if options.store:
            check_takes_summaries(Path(options.store))
        self._launch = Launch(self._words, options, reclaim, self._variables)
        self._guests: Guests | None = None
        try:
            if reclaim and (reclaim.guest is not None or reclaim.tasks is not None):
                self._guests = Guests(reclaim)
                self._guests.prepare(self._launch.folder, self._variables)
                self._launch.note(logs=str(self._guests.logs))
        except BaseException:
            self.close(ran=False)
            raise

    def run(self, *, pass_signals: bool) -> int:
        """The launcher's exit status, negative for a signal."""
        command = Command(self._words, self._launch.environment())
        with command.passing_signals() if pass_signals else nullcontext():
            try:
                command.start()
            except FallowError:
                self.close(ran=False)
                raise
            try:
                status = command.wait()[0]
            finally:
                if self._guests:
                    end_guests(self._launch.folder)
        with suppress(OSError):
            self._launch.note(exit_status=status)
        return status

    def summarise(self) -> "MpiProfile":
        profile = _read(self._launch.folder)
        return replace(profile, notices=(*profile.notices, *self._keep(profile)))

    def close(self, *, ran: bool = True) -> None:
        if self._guests:
            self._guests.close()
        self._launch.clear(ran=ran)

    def _keep(self, profile: "MpiProfile") -> list[Notice]:
        from fallow.mpi.profile import summary_of

        if not self._store or not (profile.job_id or "").isdecimal():
            return [Notice("warning", "Nothing was stored, because this is not a Slurm job.")] * self._named_store
        try:
            add_summary(Path(self._store), summary_of(profile))
        except FallowError as error:
            return [Notice("warning" if self._named_store else "note", "Nothing was stored.", (str(error),))]
        return []


def profile_mpi(launch: Sequence[str], options: MpiOptions | None = None) -> "MpiProfile":
    """Run a launch such as `mpirun ...` on this process's streams, and say where its ranks waited."""
    return _run(launch, options, None)


def reclaim_mpi(
    launch: Sequence[str], reclaim: ReclaimOptions | None = None, options: MpiOptions | None = None
) -> "MpiProfile":
    """Run and profile a launch, with its ranks sleeping through their waits and any guests working meanwhile."""
    return _run(launch, options, reclaim or ReclaimOptions())


def read_mpi_record(folder: Path | str | None = None) -> "MpiProfile":
    """Read the profile in a folder that `record` named. The default is the newest running or killed launch."""
    return _read(Path(folder) if folder else latest_leftover(os.environ))


def write_mpi_page(profile: "MpiProfile", out: Path | str) -> None:
    """Write the profile as one HTML file that opens offline."""
    from fallow.report.mpi.page import mpi_page

    write_text(out, mpi_page(profile))


def _run(launch: Sequence[str], options: MpiOptions | None, reclaim: ReclaimOptions | None) -> "MpiProfile":
    run = MpiRun(launch, options or MpiOptions(), reclaim, os.environb)
    try:
        run.run(pass_signals=False)
        return run.summarise()
    finally:
        run.close()


def _read(folder: Path) -> "MpiProfile":
    from fallow.mpi.no_record import why_no_records
    from fallow.mpi.profile import profile_of
    from fallow.mpi.reclaimed import reclaimed_of
    from fallow.mpi.records import read_launches

    facts, launches = read_facts(folder), read_launches(folder)
    if not launches:
        raise FallowError(why_no_records(folder, facts))
    profile, notices = profile_of(launches[0], facts), []
    if len(launches) > 1:
        text = (
            f"The command made {len(launches)} MPI launches. This is the longest, of {counted(profile.ranks, 'rank')}."
        )
        if all(launch[0]["size"] == 1 for launch in launches):
            text += " If they should have been one, the launcher is of another MPI than the program."
        notices.append(Notice("warning", text))
    if facts.strategy:
        wait_s = float(profile.by_rank["wait_s"].sum())
        tasks = read_tasks(folder, Path(facts.logs)) if facts.logs else []
        reclaimed, told = reclaimed_of(launches, facts, read_accounts(folder), tasks, wait_s)
        profile, notices = replace(profile, reclaimed=reclaimed), notices + told
    return replace(profile, notices=(*profile.notices, *notices))
