"""Which commands share a card, in simulated time."""

import random

import pytest
from helpers.simulated_sweep import TOTAL_MIB, Program, best_fixed_s, packed
from helpers.support import seeds

from fallow.pack.host import this_host


def sweep(count, busy, text="python train.py --seed {}", **more):
    return [Program(text.format(n), busy, **more) for n in range(count)]


def in_turn_s(programs):
    return sum(program.alone_s for program in programs)


def heavy_pairs_s(outcome):
    return 0.2 * sum(sum(program.busy > 0.5 for program in here) > 1 for here in outcome.company)


@pytest.mark.parametrize("lists_processes", [True, False])
@pytest.mark.parametrize("busy", [0.05, 0.1, 0.14])
def test_light_commands_come_near_the_best_fixed_number(busy, lists_processes):
    programs = sweep(96, busy)
    outcome = packed(programs, lists_processes=lists_processes)
    assert in_turn_s(programs) / outcome.wall_s > 4 and best_fixed_s(programs) / outcome.wall_s > 0.75


@pytest.mark.parametrize("load_s", [0, 25])
def test_heavy_commands_run_alone_even_if_they_hold_memory_idle_at_first(load_s):
    programs = sweep(8, 0.98, load_s=load_s)
    outcome = packed(programs)
    assert outcome.most_at_once == 1 and outcome.wall_s == pytest.approx(in_turn_s(programs), rel=0.01)


def test_the_first_few_start_one_by_one_and_then_several_at_once():
    counts = [len(here) for here in packed(sweep(20, 0.1, work_s=60)).company]
    assert list(dict.fromkeys(counts))[:3] == [1, 2, 3] and list(dict.fromkeys(counts))[3] >= 8


def test_a_sweep_that_turns_heavy_soon_runs_one_at_a_time():
    programs = sweep(12, 0.1) + sweep(30, 0.98)
    outcome = packed(programs)
    assert max(map(len, outcome.company[len(outcome.company) // 2 :])) == 1
    assert outcome.wall_s < 1.03 * (in_turn_s(programs[12:]) + in_turn_s(programs[:12]) / 2)


def test_a_new_word_is_measured_before_more_of_its_kind_start():
    assert not heavy_pairs_s(packed(sweep(4, 0.1, "train small {}") + sweep(4, 0.95, "train large {}")))
    named = [Program(f"train --name {a}{b}", 0.1, work_s=30) for a in "abcd" for b in "abcd"]
    assert packed(named).most_at_once >= 10


def test_the_number_that_sets_the_size_is_told_from_the_seed():
    sizes = {8: (0.1, 2000), 512: (0.98, 60_000)}
    programs = [Program(f"train --batch {b} --seed {n}", *sizes[b]) for n in range(20) for b in sizes]
    outcome = packed(programs)
    assert outcome.most_at_once >= 8 and not outcome.overflows and not heavy_pairs_s(outcome)


@pytest.mark.parametrize(
    ("limits", "needs", "most", "reason"),
    [
        ({}, {"mib": 20_000}, 3, "gpu_memory"),
        ({"cores": 4}, {}, 4, "cpus"),
        ({"cores": 1}, {}, 1, "cpus"),
        ({"host_mib": 30_000}, {"host_mib": 5000}, 5, "host_memory"),
        ({"most": 2}, {}, 2, "max_per_gpu"),
    ],
)
def test_memory_and_cpus_limit_how_many_fit(limits, needs, most, reason):
    outcome = packed(sweep(24, 0.05, work_s=60, **needs), **limits)
    assert (outcome.most_at_once, max(outcome.held_back_s, key=outcome.held_back_s.get)) == (most, reason)


def test_every_gpu_gets_a_command_before_any_gets_two():
    assert [len(here) for here in packed(sweep(3, 0.1), gpus=4).company[:4]] == [1, 1, 1, 0]
    programs = sweep(96, 0.2)
    assert packed(programs, gpus=4, cores=64).wall_s < packed(programs).wall_s / 3


@pytest.mark.parametrize("seed", seeds(8, 200))
def test_any_mix_finishes_no_slower_than_in_turn_and_its_saving_is_not_overstated(seed):
    chance = random.Random(seed)
    kinds = [
        {
            "text": f"python {chance.choice('ab')}.py --{chance.choice('xy')} {{}}",
            "busy": chance.choice((0.05, 0.1, 0.25, 0.45, 0.98)),
            "mib": chance.choice((800, 8000, 30_000, TOTAL_MIB - 5000)),
            "work_s": chance.choice((2, 20, 60)),
            "load_s": chance.choice((0, 0, 8)),
        }
        for _ in range(chance.randint(1, 4))
    ]
    programs = [program for kind in kinds for program in sweep(chance.randint(4, 16), **kind)]
    programs = chance.sample(programs, len(programs)) if seed % 2 else programs
    outcome = packed(programs, lists_processes=bool(seed % 3), seed=seed)
    assert outcome.wall_s < 1.03 * in_turn_s(programs)
    assert 0.6 < outcome.estimated_s / in_turn_s(programs) < 1.1


def test_the_host_is_the_least_that_the_machine_its_cgroups_and_slurm_allow(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    files = {"proc/meminfo": "MemTotal: 9999999999 kB\nMemAvailable: 102400000 kB\n", "proc/self/cgroup": "0::/a/b\n"}

    def host(more=None, **variables):
        for name, text in (files | (more or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        found = this_host(variables, tmp_path)
        return found.cores, found.memory_mib

    assert host() == (64, 100_000)
    assert host(SLURM_CPUS_ON_NODE="8", SLURM_MEM_PER_CPU="2000") == (8, 16_000)
    assert host(SLURM_MEM_PER_NODE="0") == (64, 100_000)
    limits = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/memory.max": str(1 << 30)}
    assert host({f"sys/fs/cgroup/{name}": text for name, text in limits.items()}) == (2.5, 1024)
