"""`watch`'s survey of the node: the command's own processes and GPUs, and whoever else is on those."""

import os
import time
from collections.abc import Mapping, Sequence

from fallow.model.samples.devices import Device
from fallow.model.samples.records import Client, Clients, Holder, HostUse
from fallow.monitor.attribution.census import SERVICES
from fallow.monitor.attribution.holdings import UNKNOWN, Claim, Survey
from fallow.monitor.attribution.processes import Process, user_name
from fallow.monitor.attribution.runs import ProcessMeter, printed_id, restart_count
from fallow.monitor.watch.family import Family
from fallow.monitor.watch.tasks import Claims, Task
from fallow.probes.network import Network
from fallow.probes.processes import in_container, is_alive
from fallow.probes.visible import visible_devices

_OWN = "watched"
# The kernel counts CPU time in steps of 10 ms.
_SHORTEST_READING_NS = 250_000_000


class CommandCensus:
    """The command holds the GPUs that its environment names, and any other that it uses, from its start to its end."""

    def __init__(self, variables: Mapping[str, str], task: Task | None, *, is_attached: bool = False) -> None:
        self._variables, self._task, self._is_attached = variables, task, is_attached
        self._user = user_name(os.getuid())
        self._in_container = in_container()
        self._job = variables.get("SLURM_JOB_ID") if printed_id(variables) else None
        self.claims = Claims(task)
        self.family = Family(None if task else self._job)
        self._meter = ProcessMeter(self.family.proc)
        self._looked_ns = time.monotonic_ns()
        self._network = Network(self._looked_ns) if not task or task.first_on_node else None
        self._there_before: set[int] = set()
        self._touched: set[str] = set()
        self._visible: set[str] = set()
        self._metered: tuple[int, float] | None = None

    def follow(self, pid: int, start_ns: int) -> None:
        self.family.follow(pid, start_ns)
        used_s = self._meter.read(self.family.members().values())[0] if self._is_attached else 0
        self._metered = start_ns, used_s

    def choose(self, devices: Sequence[Device]) -> Sequence[Device]:
        """The GPUs to sample: in a job only its own, and elsewhere all, because the command may pick any."""
        # Numbers count among all GPUs, so they are read before any is left out.
        self._visible = {device.uuid for device in visible_devices(devices, self._variables, in_job=bool(self._job))}
        offered = (self._job and self._named(devices)) or devices
        return [device for device in offered if self.claims.take(device.uuid)]

    def survey(self, devices: Sequence[Device], clients: Sequence[Client]) -> Survey:
        metered, members = self._metered, self.family.members()
        survey = Survey(time.monotonic_ns())
        if not (metered and self.family.root):
            self._there_before = {client.pid for client in clients}
            return survey
        pid, start_ns = self.family.root
        survey.holders = {_OWN: self._holder(start_ns), UNKNOWN.key: UNKNOWN}
        claimed = (self._claim_used(client, client.pid in members, start_ns, survey) for client in clients)
        if named := tuple(filter(None, claimed)):
            survey.records.append(Clients(survey.time_ns, named))
        for gpu in self._touched:
            survey.claims[gpu, _OWN] = Claim(start_ns, "process", exact=True)
        for device in self._named(devices):
            survey.claims[device.uuid, _OWN] = Claim(start_ns, "environment", exact=True)
        then_ns, before_s = metered
        if pid in members and survey.time_ns - then_ns >= _SHORTEST_READING_NS:
            cpu_s, memory_mib = self._meter.read(members.values())
            survey.records.append(HostUse(_OWN, then_ns, survey.time_ns, cpu_s - before_s, memory_mib))
            self._metered = survey.time_ns, cpu_s
        if self._network and (traffic := self._network.read(survey.time_ns)):
            survey.records.append(traffic)
        self._looked_ns = survey.time_ns
        return survey

    def _named(self, devices: Sequence[Device]) -> list[Device]:
        """The GPUs that the environment names. Ambiguous numbers are ignored, and the command's use decides."""
        return [device for device in devices if device.uuid in self._visible]

    def _claim_used(self, client: Client, is_member: bool, start_ns: int, survey: Survey) -> Client | None:
        process = self.family.process(client.pid)
        name = process.stat.name if process else None
        if name in SERVICES or not (process or self._in_container or is_alive(client.pid)):
            return None
        if self._is_own(client.pid, process, is_member):
            self._touched.add(client.gpu_uuid)
            return Client(client.gpu_uuid, client.pid, client.memory_mib, _OWN, name)
        since_ns = start_ns if client.pid in self._there_before else self._looked_ns
        survey.claims.setdefault((client.gpu_uuid, UNKNOWN.key), Claim(since_ns, "process"))
        return None

    def _is_own(self, pid: int, process: Process | None, is_member: bool) -> bool:
        if pid in self._there_before and not self._task:
            return is_member and self._is_attached
        # In a container the driver gives the host's ids, which mean nothing here. A newcomer is taken for our own.
        if process is None:
            return self._in_container
        own = self.family.process(os.getpid())
        return is_member or bool(self._task and own and own.step == process.step)

    def _holder(self, start_ns: int) -> Holder:
        if not self._job:
            return Holder(_OWN, "outside", start_ns, user=self._user)
        restart = restart_count(self._variables)
        return Holder(_OWN, "job", start_ns, printed_id(self._variables), self._job, restart=restart, user=self._user)
