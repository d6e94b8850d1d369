/* When a waiting rank sleeps, and for how long. */
#include "library.h"

/* A sleep and its waking cost about a tenth of this. */
#define WORTH_A_SLEEP (120 * US)
#define BRIEF_SPIN (3 * US)
#define SHORTEST_NAP (30 * US)
/* Even a rank that expects a bell looks up, since MPI may need its help with something else. */
#define LONGEST_NAP (5 * MS)
#define LONGEST_NAP_AMONG_NODES MS
/* A rank may save up the delay that it is allowed over this time. */
#define SAVINGS (500 * MS)

/* The time up to which this rank's share of the budget is spent. */
static _Atomic int64_t spent_until;
static _Atomic int64_t usual_delay;

/* Two ranks that wake each other in turn add up their delays, so each has half of the budget. */
void charge(int64_t delay) {
    header.delay += delay;
    int64_t earliest = now() - SAVINGS, until = PEEK(spent_until);
    if (run.strategy != ADAPTIVE) return;
    /* A rare stall is the machine's, and would have held up a spinning rank too. If stalls go on, they count. */
    int64_t usual = PEEK(usual_delay), counted = MIN(delay, MAX(4 * usual, WORTH_A_SLEEP));
    POKE(usual_delay, usual + (counted - usual) / 8);
    POKE(spent_until, MAX(until, earliest) + counted * 2000000 / run.budget_ppm);
}

/* A pause earns no budget. */
void pause_resting(bool paused) {
    static int64_t since;
    if (atomic_exchange(&run.paused, paused) == paused) return;
    if (paused) since = now();
    else spent_until += now() - since;
}

bool may_ever_rest(void) { return run.strategy != WATCH && !PEEK(run.paused) && !PEEK(run.one_sided); }

bool may_rest(int64_t time) {
    if (!may_ever_rest()) return false;
    return run.strategy == SLEEP || (time >= PEEK(node->closed_until) && time >= PEEK(spent_until));
}

/* Only waits that outlast the brief spin say whether sleeping after it pays. */
void learn(Site *site, int64_t waited) {
    if (run.strategy != ADAPTIVE || waited < BRIEF_SPIN) return;
    int64_t usual = PEEK(site->usual_wait);
    /* The limit keeps one stall from making a site of short waits look long. */
    POKE(site->usual_wait, usual + (MIN(waited, 4 * MAX(usual, WORTH_A_SLEEP)) - usual) / 8);
}

bool has_short_waits(const Site *site) { return site->record.calls >= 8 && PEEK(site->usual_wait) < 2 * WORTH_A_SLEEP; }

int64_t patience_at(const Site *site) {
    if (run.strategy != ADAPTIVE) return run.strategy == SLEEP ? run.spin : INT64_MAX;
    return PEEK(site->usual_wait) >= 2 * WORTH_A_SLEEP ? BRIEF_SPIN : 2 * WORTH_A_SLEEP;
}

/* A timed sleep ends half its length late on average, so its length is a share of the wait. */
static int64_t nap_for(const Wait *wait, int64_t time) {
    Site *site = wait->visit->site;
    int64_t waited = time - wait->visit->start, usual = PEEK(site->usual_wait);
    if (run.strategy == SLEEP) return run.nap;
    if (!wait->unrung && !PEEK(site->unrung)) return one_node() ? LONGEST_NAP : LONGEST_NAP_AMONG_NODES;
    int64_t share = MIN(MAX(waited, usual), SECOND) * run.budget_ppm / 500000;
    return MIN(MAX(share, SHORTEST_NAP), LONGEST_NAP_AMONG_NODES);
}

bool rest(Wait *wait, uint32_t bell, int64_t from, int64_t *nap) {
    Site *site = wait->visit->site;
    bool is_free = !PEEK(site->is_busy);
    if (is_free) stay_home();
    let_guests_run(is_free);
    bool rung = sleep_until_rung(bell, *nap = nap_for(wait, from));
    int64_t time = now(), rung_at = PEEK(own->rung_at);
    header.sleeps++;
    header.slept += time - from;
    if (!is_free || !offer_to_guests(time - from)) header.slept_alone += time - from;
    if (rung) charge(MAX(0, time - MAX(rung_at, from)));
    if (rung && PEEK(site->unrung) > 0) POKE(site->unrung, PEEK(site->unrung) / 2);
    return rung;
}
