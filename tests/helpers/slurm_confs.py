"""Seeded slurm.conf files, in the many spellings that Slurm accepts."""

import random

from fallow.slurm.hostlist import expand_hosts

HOSTS = (
    "g[1-3]",
    "g[9-11]",
    "c[08-10]",
    "c[001-2]",
    "r[1-2]n[1-2]",
    "fat",
    "d[098-101]",
    "g-a[1,3-4]",
    "b[1-2],a7",
    "G[1-2]",
)
FEATURES = ("ib", "IB", "big")


class Conf:
    """`files` has the text of slurm.conf, after the lines that it takes to run, and of the files that it includes."""

    def __init__(self, seed, release):
        self._rng, self._release = random.Random(seed), release
        self._hosts = self._rng.sample(HOSTS, self._rng.randint(2, 6))
        groups = [self._nodes(), self._sets(), self._partitions(), self._settings()]
        # Only the order within a group matters to Slurm.
        turns = [group for group in groups for _ in group]
        self._rng.shuffle(turns)
        lines = [group.pop(0) for group in turns]
        first, inner, last = sorted(self._rng.sample(range(len(lines)), 3))
        self.files = {
            "slurm.conf": [*lines[:first], f"{self._cased('Include')} conf.d/%c.conf", *lines[last:]],
            "conf.d/other.conf": [*lines[first:inner], "include inner.conf"],
            "conf.d/inner.conf" if release == "22.05" else "inner.conf": lines[inner:last],
        }
        self.files = {name: "".join(f"{line}\n" for line in lines) for name, lines in self.files.items()}

    def _nodes(self):
        rng, lines = self._rng, []
        for hosts in self._hosts:
            if rng.random() < 0.3:
                lines.append(self._line("NodeName", self._cased("DEFAULT"), self._hardware()))
            addresses = ",".join(["127.0.0.1"] * len(expand_hosts(hosts)))
            lines.append(self._line("NodeName", hosts, [("NodeAddr", addresses), *self._hardware()]))
        return lines

    def _hardware(self):
        rng, number = self._rng, self._number
        choices = {
            # Slurm 22.05 does not start if CPUs counts the sockets.
            "CPUs": (0.5, lambda: number(12 if self._release == "22.05" else 4, 16, 24, 32, 64)),
            "Procs": (0.1, lambda: number(8, 16)),
            "Boards": (0.1, lambda: number(1, 2)),
            "Sockets": (0.4, lambda: number(1, 2, 4)),
            "SocketsPerBoard": (0.15, lambda: number(1, 2)),
            "CoresPerSocket": (0.7, lambda: number(4, 8, 16)),
            "ThreadsPerCore": (0.5, lambda: number(1, 2)),
            "CoreSpecCount": (0.1, lambda: number(1, 2)),
            "CpuSpecList": (0.15, lambda: rng.choice(("0", "0-1", "1,2"))),
            "RealMemory": (0.9, lambda: rng.choice((number(64_000, 256_000), "250k"))),
            "MemSpecLimit": (0.2, lambda: number(2048, 100_000)),
            "Gres": (0.5, lambda: rng.choice(("gpu:4", "gpu:a100:2", "gpu:a100:2,gpu:v100:1", "gpu:h100:8,shard:16"))),
            rng.choice(("Feature", "Features")): (0.6, lambda: ",".join(rng.sample(FEATURES, rng.randint(1, 2)))),
            "Reason": (0.1, lambda: r'"ticket \#7: CPUs=3"'),
        }
        pairs = [(key, value()) for key, (chance, value) in choices.items() if rng.random() < chance]
        rng.shuffle(pairs)
        return [("RealMemory", "5000")] * (rng.random() < 0.1) + pairs

    def _sets(self):
        rng = self._rng
        by_name = rng.choice((rng.choice(self._hosts), *[self._cased("ALL")] * (self._release >= "23.02")))
        return [
            self._line("NodeSet", "featured", [("Feature", rng.choice(FEATURES))]),
            self._line("NodeSet", "named", [("Nodes", by_name)]),
        ]

    def _partitions(self):
        rng, lines = self._rng, []
        for name in ("DEFAULT", "gpu", "GPU", "default", "cpu"):
            pairs = [
                (key, self._number(1, 8, 20)) for key in ("PriorityTier", "PriorityJobFactor") if rng.random() < 0.4
            ]
            pairs += [("Priority", self._number(9, 50))] * (rng.random() < 0.15)
            members = rng.sample([*self._hosts, "featured", "named"], rng.randint(1, 3))
            members += ["feature{big}"] * (self._release >= "26.05" and rng.random() < 0.3)
            nodes = rng.choice((",".join(members), f'"{" ".join(members)}"', self._cased("ALL")))
            if name == "gpu" or rng.random() < 0.7:
                pairs.append(("Nodes", self._cased("ALL") if name == "gpu" and rng.random() < 0.5 else nodes))
            lines.append(self._line("PartitionName", name, pairs))
        return lines

    def _settings(self):
        rng = self._rng
        values = [(key, self._number(0, 64, 1000)) for key in ("PriorityWeightAge", "PriorityWeightQOS") * 2]
        values += [
            ("PriorityType", "priority/multifactor"),
            ("SchedulerType", rng.choice(("sched/builtin", "sched/backfill"))),
            ("PriorityMaxAge", rng.choice(("14-0", "90", "1:30", "2-03:04:05"))),
            ("PriorityFavorSmall", self._cased(rng.choice(("yes", "no", "true", "0")))),
        ]
        return [self._line(key, value, []) for key, value in values]

    def _line(self, key, value, pairs):
        rng, text = self._rng, self._rng.choice(("", "", " ", "\t", "   "))
        for nth, (name, given) in enumerate([(key, value), *pairs]):
            text += rng.choice((" ", " ", "\t", " \\\n    ", " \\  # more\n")) if nth else ""
            quoted = f'"{given}"' if '"' not in given and rng.random() < 0.1 else given
            text += self._cased(name) + rng.choice(("=", "=", "=", " = ", "= ")) + quoted
        return text + rng.choice(("", "", "  ", " # CPUs=1", "\n", "\n#NodeName=old CPUs=2"))

    def _cased(self, word):
        return self._rng.choice((word, word, word.lower(), word.upper()))

    def _number(self, *values):
        return self._rng.choice(("{}", "{}", "{}", "{:#x}", "0{:o}")).format(self._rng.choice(values))
