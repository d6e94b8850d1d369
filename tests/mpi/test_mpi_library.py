"""The library sees every call, and changes no result."""

import os
import re
import subprocess
from collections import Counter

import pytest
from helpers.launches import PROGRAMS, counts, launch, plain, under
from helpers.support import FULL, seeds

import fallow
from fallow.mpi.build import FLAGS, SOURCES

MODES = ("profile", "adaptive", "sleep") if FULL else ("adaptive",)
SCRIPT = {"Barrier": 3, "Bcast": 4, "Allreduce": 5, "Sendrecv": 6, "Irecv": 7, "Isend": 7, "Waitall": 7}
SCRIPT |= dict.fromkeys(("Send", "Probe", "Iprobe", "Recv", "Test", "Comm_split", "Reduce", "Finalize"), 1)
SOURCE_OF = {"c": "script.c", "c++": "script.c", **dict.fromkeys(("mpif.h", "use mpi", "mpi_f08"), "script.F90")}


def mixed(text):
    """Each rank's hash, and all ranks' own counts of their calls."""
    lines = sorted(line.split() for line in text.splitlines())
    tallies = (Counter({name: int(count) for name, count in (word.split("=") for word in line[2:])}) for line in lines)
    return [line[:2] for line in lines], sum(tallies, Counter())


@pytest.mark.parametrize("binding", SOURCE_OF)
def test_each_binding_has_exact_counts_and_its_own_lines(mpi, binding, capfd):
    for mode in ("profile", "adaptive") if FULL else ("profile",):
        printed, profile = under(mode, launch(mpi, binding), capfd)
        assert printed == "54\n"
        assert counts(profile) == {f"MPI_{name}": 2 * count for name, count in SCRIPT.items()}
        source = (PROGRAMS / SOURCE_OF[binding]).read_text().splitlines()
        misplaced = {
            line for call, line in profile.by_site["call", "line"].rows() if f"{call}(" not in source[line - 1]
        }
        # gfortran itself marks some calls through a module's interfaces with the first line of the program.
        assert misplaced <= ({2} if binding in ("use mpi", "mpi_f08") else set())
        assert "MPI_Allreduce(" in source[profile.by_site.filter(call="MPI_Allreduce")["line"].item() - 1]


def test_mpi4py_has_exact_counts(python, capfd):
    words = python(2, PROGRAMS / "script.py")
    for mode in MODES:
        printed, profile = under(mode, words, capfd)
        assert printed == "54\n"
        assert counts(profile) == {f"MPI_{name}": 2 * count for name, count in SCRIPT.items()}
        assert profile.by_site.filter(call="MPI_Allreduce")["site"].item().startswith("script.py:")


@pytest.mark.parametrize("ranks", [3, 5])
def test_sums_are_identical_to_the_bit(mpi, ranks, capfd):
    words = launch(mpi, "cases", "sums", 240 if FULL else 24, ranks=ranks)
    expected = plain(words)
    for mode in MODES:
        printed, profile = under(mode, words, capfd)
        assert printed == expected
        assert mode == "profile" or profile.reclaimed.sleeps


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_a_random_mix_gives_the_same_results_and_exact_counts(mpi, seed, capfd):
    ranks = 2 + seed % 3
    words = launch(mpi, "mix", seed, 1500 if ranks == 2 else 300, ranks=ranks)
    expected, _ = mixed(plain(words))
    assert len(expected) == ranks
    for mode in {"profile", *MODES}:
        printed, profile = under(mode, words, capfd)
        assert (expected, counts(profile)) == mixed(printed)
    if seed == 0:
        table = set(
            re.findall(
                r"(?m)^(?:CALL|BIG)\((\w+), \w+, (?!START|ABORT|CONTROL|WINDOW)", (SOURCES / "calls.h").read_text()
            )
        )
        assert set(counts(profile)) == {f"MPI_{name}" for name in table}


PRINTS = {"pending": "5", "early": "passed", "threads": "3915", "window": "5", "bottom": "2", "callback": "passed"}


@pytest.mark.parametrize("case", PRINTS)
def test_awkward_programs_neither_hang_nor_change(mpi, case, capfd):
    for mode in MODES:
        printed, profile = under(mode, launch(mpi, "cases", case, limit_s=30), capfd)
        assert printed.strip() == PRINTS[case]
        if case == "threads":
            assert counts(profile)["MPI_Allreduce"] == counts(profile)["MPI_Sendrecv"] == 180
            assert profile.wait_pct + profile.transfer_pct <= 100.001
        if case == "window":
            assert profile.reclaimable_pct == 0 < profile.wait_pct


def test_errors_reach_the_handler_that_they_would_have(mpi, capfd):
    words = launch(mpi, "cases", "errors", limit_s=30)
    printed, _ = under("adaptive", words, capfd)
    assert printed == plain(words)
    assert len(printed.split()) == 8
    assert "0" not in printed.split()


def test_a_rank_without_the_library_hangs_nobody(mpi, capfd):
    words = launch(mpi, "cases", "sums", 12, ranks=1)
    words += [":", "-n", "1", "env", "-u", "LD_PRELOAD", *words[-3:]]
    # Reclaiming waits five seconds for the missing rank.
    profile = (fallow.reclaim_mpi if FULL else fallow.profile_mpi)(words)
    assert capfd.readouterr().out == plain(words)
    assert not profile.complete
    assert "Only 1 of 2 ranks left a record" in profile.notices[0].text


def test_the_c_has_no_warnings(mpi):
    strict = ("-Werror", "-Wshadow", "-Wconversion", *(["-c"] if FULL else ["-fsyntax-only"]))
    subprocess.run([f"mpicc.{mpi}", *FLAGS, *strict, *SOURCES.glob("*.c")], check=True)


def test_the_sanitizers_find_nothing(mpi, capfd, monkeypatch):
    cases = [("mix", 7, 400), ("cases", "threads"), ("cases", "many", 9000)]
    cases += [("cases", "pending"), ("cases", "errors"), ("mpi_f08",)] * FULL
    launches = [launch(mpi, *case) for case in cases]
    monkeypatch.setenv("FALLOW_MPI_CFLAGS", "-O0 -g -fsanitize=address,undefined -fno-sanitize-recover=all")
    # Neither MPI frees all that it takes.
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    runtime = plain(["gcc", "-print-file-name=libasan.so"]).strip()
    for words in launches:
        first = f'LD_PRELOAD={os.path.realpath(runtime)}:$LD_PRELOAD exec "$0" "$@"'
        at = words.index("-n") + 2
        for mode in MODES:
            _, profile = under(mode, [*words[:at], "sh", "-c", first, *words[at:]], capfd)
            assert profile.calls > 10
