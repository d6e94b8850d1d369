"""The process beside each rank that runs its guests, holds them in check, and ends them with the rank.

Its standard input is a socket to the rank, which sends one line when MPI has started, and closes it at the end.
Its standard output is the memory of its `GuestControl`. For tasks, each core that the rank offers has its own keeper.
"""

import json
import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from fallow.mpi.claims import Claims
from fallow.mpi.descendants import Descendants, ignore_stops
from fallow.mpi.guest_control import GuestControl
from fallow.mpi.memory import Memory
from fallow.probes.proc_stat import Stat, read_all, read_queued_s, read_stat, read_total

# The keeper and its guests have this variable, with the launch's folder as its value.
MARK = "FALLOW_MPI_GUEST"
PLAN = "guests.json"
RESULT_VERSION = 1
GRACE_S = 2.0
MOST_THREADS = 512
_LOOK_EVERY_S, _ACCOUNT_EVERY_S = 0.25, 30
# A rank that rarely sleeps is given no task. If its task gets hardly any CPU time for 5 s, another rank takes it over.
_LEAST_SLEEP, _STARVED_AFTER_S, _HARDLY_BEGUN_S = 0.02, 5, 0.1
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Launchers' variables, with which a guest that uses MPI would take itself for one of the host program's ranks.
_LAUNCHERS = tuple(b"OMPI_ PMIX_ PMI_ PRTE_ HYDRA_ MPI_LOCAL MPIR_CVAR_CH3_INTERFACE FALLOW_MPI_RUN".split())


class Keeper:
    def __init__(self, runs: str, plan: dict[str, Any], briefing: bytes, slot: int = 0) -> None:
        *numbers, folder = briefing.split(b" ", 4)
        self._rank_pid, self._rank, self._size, neighbours = map(int, numbers)
        self._runs, self._plan, self._woken = runs, plan, _wake_on_signals()
        self._account_path = f"{os.fsdecode(folder)}/{self._rank}{f'-{slot}' if slot else ''}.guests"
        self._descendants, self._memory, self._control = Descendants(), Memory(), GuestControl(1, slot)
        free_mib = self._memory.free_mib()
        self._share_mib = free_mib / 2 / neighbours
        self._limit_mib = 0
        self._reserve_mib = free_mib / 10
        self._watches_fallow = plan["host"] == os.uname().nodename and read_stat(plan["pid"]) is not None
        self._is_ending = self._is_paused = False
        self._since = time.monotonic(), self._control.slept_s()
        self._looked = self._accounted = time.monotonic()
        self._delay_s, self._credit_s = read_queued_s(self._rank_pid), 0.0
        self._account: dict[str, Any] = {"cpu_s": 0.0, "taken_s": 0.0, "paused_s": 0.0, "ended": False, "guest": None}
        self._account |= {"slot": slot, "lost_s": 0.0}

    def work(self) -> None:
        try:
            self._write_account()
            if self._plan["guest"] is not None:
                self._account["guest"] = self._run(self._plan["guest"], f"rank-{self._rank}.log")
            else:
                self._work_off(Claims(self._runs, self._rank, self._size))
        except OSError as error:
            self._account["problem"] = f"{error.filename or 'a guest'}: {error.strerror}"
        finally:
            self._descendants.end(0)
            self._account |= {"ended": True, "cpu_s": self._descendants.cpu_s([])}
            self._write_account()

    def _work_off(self, claims: Claims) -> None:
        idle_s = 1.0
        while not self._is_ending:
            for nth, (key, log, script) in claims.free():
                while not self._is_ending and self._sleep_share() < _LEAST_SLEEP:
                    self._since = time.monotonic(), self._control.slept_s()
                    self._pause(self._until_next_look())
                if self._is_ending:
                    return
                if claims.take(nth):
                    result = self._run(script, log)
                    _write_json(f"{self._plan['logs']}/results/{key}.json", result)
                    if result["outcome"] in ("interrupted", "crowded_out"):
                        self._account["lost_s"] += result.get("cpu_s", 0)
                    if result["outcome"] == "interrupted":
                        claims.give_back(nth)
            # Keep looking, since another rank may give a task back.
            self._pause(idle_s)
            idle_s = min(1.2 * idle_s, 60)

    def _cores(self) -> set[int]:
        """A --guest gets all of the rank's cores, and a task one."""
        cores = self._control.cores()
        return set(cores) if self._plan["guest"] else {cores[self._control.slot]}

    def _sleep_share(self) -> float:
        return (self._control.slept_s() - self._since[1]) / (time.monotonic() - self._since[0])

    def _is_starved(self, cpu_before: float) -> bool:
        is_new = self._plan["guest"] is None and self._account["cpu_s"] - cpu_before < _HARDLY_BEGUN_S
        has_waited = time.monotonic() - self._since[0] > _STARVED_AFTER_S
        return is_new and has_waited and self._sleep_share() < _LEAST_SLEEP / 2

    def _until_next_look(self) -> float:
        """Seconds to the next check. All keepers check together, so the program is held up once and not once a rank."""
        return _LOOK_EVERY_S - time.time() % _LOOK_EVERY_S

    def _run(self, script: str, log: str) -> dict[str, Any]:
        result = {"format_version": RESULT_VERSION, "rank": self._rank, "log": log, "outcome": "interrupted"}
        while self._memory.free_mib() < 2 * self._reserve_mib and not self._is_ending:
            self._pause(1)
        if self._is_ending or not read_stat(self._rank_pid):
            self._is_ending = True
            return result
        started, cpu_before = time.monotonic(), self._descendants.cpu_s([])
        self._since = started, self._control.slept_s()
        sharers = 1 if self._plan["guest"] else len(self._control.cores())
        self._limit_mib = self._plan["memory_mib"] or max(16, int(self._share_mib / sharers))
        words = [*map(os.fsencode, self._plan["shell"]), b"-c", os.fsencode(script)]
        with open(f"{self._plan['logs']}/{log}", "ab") as file:
            pid = self._descendants.start(words, self._environment(), file.fileno(), self._cores())
        self._is_paused = False
        self._hand_over({pid})
        outcome, ended = self._supervise(pid, cpu_before)
        self._hand_over(set())
        if self._is_ending:
            self._account["cpu_s"] = self._descendants.cpu_s(self._descendants.members())
            self._write_account()
        status = (ended | self._descendants.end(GRACE_S if self._is_ending else 0)).get(pid)
        outcome = outcome or ("failed" if status else "done")
        times = {"run_s": time.monotonic() - started, "cpu_s": self._descendants.cpu_s([]) - cpu_before}
        return result | times | {"outcome": outcome, "exit_status": status, "memory_limit_mib": self._limit_mib}

    def _supervise(self, pid: int, cpu_before: float) -> tuple[str | None, dict[int, int]]:
        """Watch the guest, and return why it must be ended, if it must. A --guest's children may outlive it."""
        ended: dict[int, int] = {}
        while True:
            due_s = self._until_next_look()
            due = time.monotonic() + due_s
            self._pause(due_s)
            if (self._is_ending or self._is_starved(cpu_before)) and pid not in ended:
                return "interrupted", ended
            ended |= {child: status for child, status in self._descendants.reap().items() if child == pid}
            if pid in ended and (self._is_ending or self._plan["guest"] is None or not self._descendants.members()):
                return "interrupted" if self._fell_with_job(ended[pid]) else None, ended
            if time.monotonic() >= min(due, self._looked + 2 * _LOOK_EVERY_S) and (offence := self._look()):
                return offence, ended

    def _fell_with_job(self, status: int) -> bool:
        """Whether the guest died of the job's end. Slurm signals processes one by one, and may reach it first."""
        if (-status if status < 0 else status - 128) not in (*_ENDING, signal.SIGKILL):
            return False
        deadline = time.monotonic() + 0.3
        while not self._is_ending and time.monotonic() < deadline:
            self._pause(0.1)
        return self._is_ending

    def _pause(self, seconds: float) -> None:
        self._is_ending |= _ends_within(seconds, self._woken)

    def _look(self) -> str | None:
        rank, members = read_stat(self._rank_pid), self._descendants.members()
        fallow = read_stat(self._plan["pid"]) if self._watches_fallow else rank
        if not (rank and fallow) or rank.is_zombie or fallow.is_zombie:
            self._is_ending = True
            return None
        self._descendants.confine(members, self._cores())
        self._throttle(members)
        if self._looked - self._accounted > _ACCOUNT_EVERY_S:
            self._write_account()
        if sum(member.threads for member in members) > MOST_THREADS:
            return "too_many_processes"
        memory_mib = sum(member.memory_mib for member in members)
        self._control.tell_size(memory_mib)
        if memory_mib > self._limit_mib and _own_mib(members) > self._limit_mib:
            return "out_of_memory"
        return "crowded_out" if self._memory.free_mib() < self._reserve_mib else None

    def _throttle(self, members: list[Stat]) -> None:
        """Pause guests that are over budget for time taken from a ready rank, even in groups that it cannot stop."""
        now, cpu_s, delay_s = time.monotonic(), self._descendants.cpu_s(members), read_queued_s(self._rank_pid)
        taken_s = max(0, min(delay_s - self._delay_s, cpu_s - self._account["cpu_s"]))
        passed_s, self._looked, self._delay_s = now - self._looked, now, delay_s
        self._account["cpu_s"] = cpu_s
        self._account["taken_s"] += taken_s
        if self._plan["budget_pct"] is None:
            return
        allowed = self._plan["budget_pct"] / 100
        self._credit_s = min(self._credit_s + allowed * passed_s - taken_s, 2 * allowed)
        self._account["paused_s"] += passed_s * self._is_paused
        if self._credit_s < -allowed * _LOOK_EVERY_S or (self._is_paused and self._credit_s < 0):
            self._is_paused = True
            self._hand_over(set())
            self._descendants.signal(signal.SIGSTOP, members)
            return
        if self._is_paused:
            self._is_paused = False
            self._descendants.signal(signal.SIGCONT, members)
        self._hand_over({member.group for member in members})

    def _hand_over(self, groups: set[int]) -> None:
        """Let the rank control these process groups. Under the sleep strategy, guests are left to the kernel."""
        if self._plan["budget_pct"] is not None:
            self._control.hand_over(groups)

    def _environment(self) -> dict[bytes, bytes]:
        kept = {name: value for name, value in os.environb.items() if not name.startswith(_LAUNCHERS)}
        own = {os.fsencode(name): os.fsencode(value) for name, value in self._plan["variables"].items()}
        return kept | own | {b"FALLOW_RANK": b"%d" % self._rank, b"FALLOW_RANKS": b"%d" % self._size}

    def _write_account(self) -> None:
        self._accounted = time.monotonic()
        with suppress(OSError):
            _write_json(self._account_path, self._account | {"keeper_s": time.process_time()})
        if self._is_ending:
            # Close the socket, which the rank waits for.
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _own_mib(members: list[Stat]) -> float:
    """The processes' proportional set size, in which pages that forked processes share count once."""
    return sum(read_total(f"/proc/{member.pid}/smaps_rollup", b"Pss:") or 0 for member in members) / 1024


def _write_json(path: str, value: object) -> None:
    with open(f"{path}.fresh", "w") as file:
        json.dump(value, file)
    os.replace(f"{path}.fresh", path)


def _wake_on_signals() -> int:
    """A pipe from which this process can read the numbers of the signals that it gets."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (*_ENDING, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    ignore_stops()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return woken


def _ends_within(seconds: float, woken: int) -> bool:
    """Wait that long, or until a signal comes. Returns whether the rank or a signal has said to end."""
    ready = select.select([0, woken], [], [], max(0, seconds))[0]
    signals = os.read(woken, 4096) if woken in ready else b""
    return 0 in ready or any(number in _ENDING for number in signals)


def _keep_each_core(runs: str, plan: dict[str, Any], briefing: bytes) -> None:
    """Fork a keeper for each core, as the rank's threads come to use more of them."""
    control, woken, slot = GuestControl(1), _wake_on_signals(), 0
    while True:
        while slot < len(control.cores()):
            # A signal for the new keeper must not go to this process's pipe.
            signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
            if not os.fork():
                return Keeper(runs, plan, briefing, slot).work()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
            slot += 1
        if _ends_within(_LOOK_EVERY_S - time.time() % _LOOK_EVERY_S, woken):
            return None


def main() -> None:
    # Close inherited files, because the launcher waits for any process that holds the rank's pipes.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [*_ENDING, signal.SIGUSR1, signal.SIGUSR2])
    runs = os.environ[MARK]
    plan = json.loads(read_all(f"{runs}/{PLAN}"))
    with suppress(OSError):
        os.chdir(plan["folder"])
    if not (briefing := os.read(0, 8192).removesuffix(b"\n")):
        return
    if plan["guest"]:
        Keeper(runs, plan, briefing).work()
    else:
        _keep_each_core(runs, plan, briefing)
