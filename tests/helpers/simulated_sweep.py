"""The scheduler on simulated gpus, in simulated time."""

import random
from dataclasses import dataclass, field

from fallow.formats.commands import Command
from fallow.model.samples.devices import Device
from fallow.pack.gpu_use import Gpu, Reading
from fallow.pack.host import Host
from fallow.pack.scheduler import SweepScheduler
from fallow.pack.tenants import Use
from fallow.sharing.interference import site_interference

STEP_S, TOTAL_MIB = 0.2, 80_000
MODEL = site_interference("time-slicing", ())


@dataclass(frozen=True)
class Program:
    """It starts for `start_s`, takes its memory over a second, loads for `load_s`, and then works."""

    text: str
    busy: float
    mib: int = 1000
    work_s: float = 20
    start_s: float = 3
    load_s: float = 0
    cores: float = 1
    host_mib: int = 2000

    @property
    def alone_s(self):
        return self.start_s + self.load_s + self.work_s


@dataclass
class Outcome:
    wall_s: float = 0
    estimated_s: float = 0
    overflows: int = 0
    # At each step, the programs that were on each gpu.
    company: list = field(default_factory=list)
    held_back_s: dict = field(default_factory=dict)

    @property
    def most_at_once(self):
        return max(map(len, self.company))


def packed(programs, gpus=1, cores=16, host_mib=128_000, most=32, lists_processes=True, seed=0):
    chance, outcome, now, done_s = random.Random(seed), Outcome(), 0.0, {}
    devices = [Device(f"GPU-{n}", memory_total_mib=TOTAL_MIB) for n in range(gpus)]
    commands = [Command(n, str(n), program.text.encode()) for n, program in enumerate(programs)]
    scheduler = SweepScheduler(
        [Gpu(d, Reading(0, 0), 3, MODEL, now) for d in devices], commands, Host(cores, host_mib), most
    )
    while scheduler.has_waiting or done_s:
        done_s |= {tenant: 0 for tenant, _ in scheduler.place(now)}
        now += STEP_S
        for gpu in scheduler.gpus:
            here = {tenant: programs[tenant.command.line] for tenant in gpu.tenants}
            outcome.company.append(list(here.values()))
            mib = {
                t: p.mib * min(1, now - t.started - p.start_s) for t, p in here.items() if now > t.started + p.start_s
            }
            working = {t: p.busy for t, p in here.items() if now > t.started + p.start_s + p.load_s + 1e-6}
            speeds = dict(zip(working, MODEL.speeds(list(working.values())), strict=True))
            busy = sum(working.values()) * chance.uniform(0.9, 1.1) if len(working) < 2 else _busy(working, speeds)
            uses = {
                t: Use(mib.get(t) if lists_processes else None, p.host_mib, p.cores * STEP_S) for t, p in here.items()
            }
            gpu.observe(now, Reading(min(1, busy), sum(mib.values())), uses)
            if sum(mib.values()) > TOTAL_MIB:
                outcome.overflows += 1
                gpu.leave(last := max(mib, key=lambda tenant: tenant.started), now, succeeded=False)
                scheduler.put_back(last.command, alone=True)
                del done_s[last]
                speeds.pop(last, None)
            for tenant, speed in speeds.items():
                done_s[tenant] += speed * STEP_S
                if done_s[tenant] >= here[tenant].work_s - 1e-6:
                    gpu.leave(tenant, now, succeeded=True)
                    scheduler.learn(tenant)
                    outcome.estimated_s += tenant.work_s
                    del done_s[tenant]
    outcome.wall_s, outcome.held_back_s = now, scheduler.held_back_s
    return outcome


def best_fixed_s(programs, most=16):
    """As with `xargs -P`, at the best of its sizes."""
    return min(_fixed_s(programs, width) for width in range(1, most + 1))


def _busy(working, speeds):
    """Switching between processes takes time of the gpu too."""
    return 1 if max(working.values()) > 0.9 else 1.1 * sum(busy * speeds[tenant] for tenant, busy in working.items())


def _fixed_s(programs, width):
    waiting, running, now = list(programs), [], 0.0
    while waiting or running:
        while waiting and len(running) < width:
            running.append([program := waiting.pop(0), now + program.start_s + program.load_s, program.work_s])
        now += STEP_S
        working = [run for run in running if now > run[1] + 1e-6]
        for run, speed in zip(working, MODEL.speeds([run[0].busy for run in working]), strict=True):
            run[2] -= speed * STEP_S
        running = [run for run in running if run[2] > 1e-6]
    return now
