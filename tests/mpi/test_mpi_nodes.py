"""Two nodes, as network namespaces whose clocks disagree."""

import pytest
from helpers.launches import own_figures, plain, two_nodes, under
from helpers.support import FULL
from test_mpi_library import mixed


@pytest.fixture
def across(tmp_path):
    with two_nodes(tmp_path) as launch:
        yield launch


@pytest.mark.parametrize("call", ["allreduce", "wait"])
def test_waits_are_measured_across_nodes(mpi, call, across, capfd):
    # Long enough that a stall of rank 0 while the ranks settle is a small part of the waiting.
    printed, profile = under("profile", across(mpi, "cases", "late", call, 1, 30, 50000), capfd)
    assert profile.by_rank["node"].to_list() == ["n1", "n2"]
    own = own_figures(printed)
    # Nodes are aligned by a collective's end, which is off by as long as the late rank has no core in it.
    unseen_s = min(own.without_core_s[1], own.in_call_s - own.before_last_s) if call == "allreduce" else 0
    wait_s = profile.by_site.filter(function="meet")["wait_s"].sum()
    assert 0.95 * own.before_last_s - unseen_s <= wait_s <= own.in_call_s * 1.001
    assert (profile.imbalance, profile.stragglers.ranks) == ("fixed", (1,))


def test_ranks_sleep_for_a_peer_on_another_node_and_guests_run_on_both(mpi, across, capfd, tmp_path):
    words = across(mpi, "cases", "until", "both", "finish")
    guest = "hostname > on$FALLOW_RANK; sleep 0.5; [ -s on0 -a -s on1 ] && touch both"
    _, profile = under("adaptive", words, capfd, guest=guest)
    assert [(tmp_path / f"on{rank}").read_text() for rank in (0, 1)] == ["n1\n", "n2\n"]
    assert profile.reclaimed.slept_pct > 30
    assert profile.reclaimed.late_wake_pct > 0


def test_a_mix_gives_the_same_results_across_nodes(mpi, across, capfd):
    words = across(mpi, "mix", 3, 400 if FULL else 60, each=2)
    assert mixed(under("adaptive", words, capfd)[0])[0] == mixed(plain([*words, "settle"]))[0]
