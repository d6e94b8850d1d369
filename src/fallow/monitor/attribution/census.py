"""The monitor's survey of the node: who has which GPU, and what each job uses of the host."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fallow.model.samples.devices import Device
from fallow.model.samples.records import NS, Client, Clients, Holder, HostUse
from fallow.monitor.attribution.holdings import Claim, Survey
from fallow.monitor.attribution.jobs import JobTable
from fallow.monitor.attribution.processes import ProcessTable, user_name
from fallow.monitor.attribution.runs import JobRun, gpu_listing
from fallow.probes.network import Network
from fallow.slurm.gres import Numbering, named_devices

# Daemons that have a GPU open on behalf of others. The kernel cuts process names at 15 letters.
SERVICES = ("nvidia-cuda-mps", "nv-hostengine", "dcgm-exporter")
# Young jobs are read at every survey, because what a job uses after its last reading is lost.
_HOST_USE_EVERY_NS, _YOUNG_NS = 8 * NS, 30 * NS
_MOST_REMEMBERED = 1000


class NodeCensus:
    def __init__(self, table: ProcessTable, jobs: JobTable, numbering: Numbering, system: Path = Path("/sys")) -> None:
        self._table, self._jobs, self._numbering = table, jobs, numbering
        self._cgroups = system / "fs/cgroup"
        self._started_ns = self._looked_ns = self._metered_ns = time.monotonic_ns()
        self._network = Network(self._started_ns, system / "class")
        self._devices: Sequence[Device] = ()
        self._named: dict[str, list[str]] = {}
        self._outsiders: dict[int, Holder] = {}
        self._cgroup_cpu_s: dict[tuple[str, int | None], float] = {}

    def choose(self, devices: Sequence[Device]) -> Sequence[Device]:
        return devices

    def survey(self, devices: Sequence[Device], clients: Sequence[Client]) -> Survey:
        runs = self._jobs.refresh()
        survey = Survey(time.monotonic_ns())
        if devices is not self._devices:
            self._devices, self._named = devices, {}
        for run in runs:
            survey.holders[run.key] = run.holder()
            self._claim_stated(run, survey)
            if run.end_ns is not None:
                survey.ends[run.key] = run.end_ns
        self._outsiders = {c.pid: self._outsiders[c.pid] for c in clients if c.pid in self._outsiders}
        if named := tuple(found for client in clients if (found := self._claim_used(client, survey))):
            survey.records.append(Clients(survey.time_ns, named))
        is_due = survey.time_ns - self._metered_ns > _HOST_USE_EVERY_NS
        self._metered_ns = survey.time_ns if is_due else self._metered_ns
        for run in runs:
            is_young = survey.time_ns - run.start_ns < _YOUNG_NS
            if run.members and run.end_ns is None and (is_due or is_young or not run.metered):
                self._meter(run, survey)
        if traffic := self._network.read(survey.time_ns):
            survey.records.append(traffic)
        for memory in (self._named, self._cgroup_cpu_s):
            if len(memory) > _MOST_REMEMBERED:
                memory.clear()
        self._looked_ns = survey.time_ns
        return survey

    def _claim_stated(self, run: JobRun, survey: Survey) -> None:
        if run.note:
            claim = Claim(run.start_ns, "prolog", exact=True)
            listings = {gpu_listing(run.note.fields, "SLURM_JOB_GPUS")}
        else:
            claim, listings = Claim(run.start_ns, "environment"), run.listings
        for listing in listings:
            if listing not in self._named:
                found = named_devices(listing, self._numbering.arrange(self._devices), self._devices)
                self._named[listing] = [device.uuid for device in found]
            for gpu in self._named[listing]:
                survey.claims[gpu, run.key] = claim
        for gpu in run.touched:
            survey.claims.setdefault((gpu, run.key), Claim(run.start_ns, "process"))

    def _claim_used(self, client: Client, survey: Survey) -> Client | None:
        """Claim the GPU for the process's owner. Returns the client with its holder and name, or None if it ended."""
        process = self._table.processes.get(client.pid)
        if not process:
            return None
        if process.stat.name in SERVICES:
            return replace(client, command=process.stat.name)
        since_ns = max(process.stat.start_ns, self._looked_ns)
        if run := self._jobs.run_of(client.pid):
            key = run.key
            # Where nothing lists a job's GPUs, one that it has used is taken to be its own from start to end.
            if not (run.note or run.listings):
                run.touched.add(client.gpu_uuid)
                since_ns = run.start_ns
        else:
            # A process outside any job, which includes what a job has left behind.
            if client.pid not in self._outsiders:
                uid = self._table.proc.uid(client.pid)
                user = None if uid is None else user_name(uid)
                self._outsiders[client.pid] = Holder(f"user {uid}", "outside", user=user)
            key = self._outsiders[client.pid].key
            survey.holders[key] = self._outsiders[client.pid]
        survey.claims.setdefault((client.gpu_uuid, key), Claim(since_ns, "process"))
        return Client(client.gpu_uuid, client.pid, client.memory_mib, key, process.stat.name)

    def _meter(self, run: JobRun, survey: Survey) -> None:
        cpu_s, memory_mib = run.use(self._cgroups)
        # A job that is known only by its steps is a new run at each, but its cgroup may have gone on counting.
        counted_s = self._cgroup_cpu_s.pop((run.job, run.restart), 0)
        if run.cgroup_paths:
            self._cgroup_cpu_s[run.job, run.restart] = cpu_s
        # What a job used before the monitor started belongs to no sampled time.
        is_new = run.start_ns > self._started_ns
        first = (run.start_ns, counted_s if counted_s <= cpu_s else 0) if is_new else (None, cpu_s)
        then_ns, before_s = run.metered or first
        if then_ns is not None and then_ns < survey.time_ns:
            survey.records.append(HostUse(run.key, then_ns, survey.time_ns, max(0.0, cpu_s - before_s), memory_mib))
        run.metered = survey.time_ns, cpu_s
