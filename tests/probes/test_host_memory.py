from types import SimpleNamespace

from fallow.probes import host_memory


class Processes(dict):
    """Each process's resident memory and its share of it, in MiB."""

    def stat(self, pid):
        return SimpleNamespace(pid=pid, memory_mib=self[pid][0], is_zombie=False)

    def own_share_mib(self, pid):
        return self[pid][1]


def test_processes_that_come_and_go_between_exact_counts_are_counted(monkeypatch):
    processes = Processes({1: (2000, 1500), 2: (2000, 1500), 3: (1000, None)})
    memory = host_memory.HostMemory(processes)

    def mib():
        return memory.mib([processes.stat(pid) for pid in processes])

    assert mib() == 4000
    monkeypatch.setattr(host_memory, "_FIRST_S", -1e9)
    processes |= dict.fromkeys((4, 5, 6), (10000, 10000))
    assert mib() == 34_000
    del processes[4], processes[5], processes[6]
    processes[1] = (2100, 1600)
    assert mib() == 4100
