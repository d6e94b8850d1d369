/* Polling until something is done. A poll that finds nothing to do returns at once, and one that moves data does
 * not. That tells waiting from transferring with no help from another rank's clock. */
#include "library.h"

#define LOOK_AROUND_EVERY (4 * US)
/* Other threads may begin or cease to compute during a long wait. */
#define LONGEST_LOOK (10 * MS)
/* A peer rings when it posts, and its data may follow a little later. */
#define AFTER_BELL (40 * US)

enum { LARGEST_TAG = 32767, PARTNERS = 32 };

int64_t slow_poll;
static int64_t polls_per_reading;
/* The seats that this thread's wait depends on. Clearing them with each Wait would cost a fifth of a call. */
static THREAD_LOCAL short partners[PARTNERS];

/* MPI makes progress in a probe that finds nothing, but MPICH not on a communicator of one rank. */
int make_progress(void) {
    static _Atomic int tag = LARGEST_TAG;
    int found = 0, error = mpi.Iprobe(run.rank, PEEK(tag), mpi.world, &found, MPI_STATUS_IGNORE);
    if (found) POKE(tag, (PEEK(tag) + LARGEST_TAG) % (LARGEST_TAG + 1));
    return error;
}

void time_idle_poll(void) {
    int64_t fastest = SECOND;
    for (int round = 0; round < 4; round++) {
        int64_t start = now();
        for (int nth = 0; nth < 8; nth++) make_progress();
        int64_t each = (now() - start) / 8;
        fastest = MIN(fastest, each);
    }
    slow_poll = 2 * US + 4 * MIN(fastest, 5 * US);
    /* Reading the clock after every poll would make each message late. */
    polls_per_reading = MAX(1, MIN(400 / MAX(fastest, 1), 8));
}

/* An MPI may poll its sockets only once they are connected, which makes every poll slower from then on. */
void keep_timing_polls(const Visit *visit) {
    static THREAD_LOCAL int64_t seen, due;
    if (visit->site->record.nature == IN_TRANSFER || visit->call->kind == TEST) return;
    seen++;
    if (visit->end < due && seen > 16 && seen & (seen - 1)) return;
    due = visit->end + 100 * MS;
    time_idle_poll();
}

void add_partner(Wait *wait, int seat) {
    if (seat == NOWHERE) wait->unrung = true;
    if (seat < 0 || &node->seats[seat] == own) return;
    for (int nth = 0; nth < wait->partner_count; nth++)
        if (partners[nth] == seat) return;
    if (wait->partner_count < PARTNERS) partners[wait->partner_count++] = (short)seat;
}

/* One side copies a large message while the other has nothing to do. That is transfer for both. */
static bool partner_is_copying(const Wait *wait, int64_t time) {
    for (int nth = 0; nth < wait->partner_count; nth++) {
        int64_t since = PEEK(node->seats[partners[nth]].poll_start);
        if (since && time - since > 4 * slow_poll) return true;
    }
    return false;
}

/* A poll is also slow if the kernel took the core away. This is how long it has done so since the last call. */
int64_t time_off_core(int64_t *behind, int64_t time) {
    int64_t before = *behind;
    *behind = time - read_clock(CLOCK_THREAD_CPUTIME_ID);
    return before ? MAX(0, *behind - before) : 0;
}

static void ring_partners(const Wait *wait) {
    for (int nth = 0; nth < wait->partner_count; nth++) ring(partners[nth]);
    ring_watchers();
}

int await(Wait *wait) {
    Visit *visit = wait->visit;
    int64_t before = visit->start + visit->waited, quiet_since = before, looked = before, behind = 0, nap = 0;
    int64_t slow = slow_poll + 20 * wait->requests, after_bell = AFTER_BELL, woke = 0;
    bool copying = false, expecting = false, just_woke = false;
    uint32_t bell = 0;
    int error, done = 0;
    for (bool first = true;; first = false) {
        POKE(own->poll_start, before);
        int64_t polls = wait->requests > 4 || just_woke ? 1 : polls_per_reading;
        while (!(error = wait->poll(wait, &done)) && !done && --polls) continue;
        int64_t time = now(), took = time - before;
        done |= error;
        /* The first poll after a sleep finds the caches cold. */
        bool moved = took > (just_woke ? 8 * slow : slow);
        if (moved && behind && took > 20 * US) {
            int64_t off = time_off_core(&behind, time);
            visit->waited += MIN(took, off);
        }
        if (!moved && !copying && !done) visit->waited += took;
        if (done && nap && time - woke < 2 * AFTER_BELL) {
            /* It had ended, and nobody rang. */
            charge(nap / 2);
            if (!wait->unrung) POKE(visit->site->unrung, 16);
        }
        visit->end = before = time;
        if (done || (wait->until && time > wait->until)) break;
        if (time - MAX(visit->looked_at, visit->start) > LONGEST_LOOK) look_meanwhile(visit);
        if (first) ring_watchers();
        else if (moved) ring_partners(wait);
        if (time - looked > LOOK_AROUND_EVERY) {
            looked = time;
            copying = partner_is_copying(wait, time);
            if (!behind && time - visit->start > 20 * US) time_off_core(&behind, time);
        }
        if ((moved && !first) || copying) quiet_since = time, wait->patience = MAX(wait->patience, AFTER_BELL);
        just_woke = false;
        if (time - quiet_since < wait->patience || !may_rest(time)) continue;
        if ((expecting = !expecting)) {
            bell = expect_bell(partners, wait->partner_count);
            continue;
        }
        POKE(own->poll_start, 0);
        bool rung = rest(wait, bell, time, &nap);
        before = woke = now();
        visit->waited += before - time;
        visit->slept += before - time;
        just_woke = true;
        behind = 0;
        if (rung) quiet_since = before, wait->patience = after_bell, after_bell += after_bell / 2, nap = 0;
    }
    POKE(own->poll_start, 0);
    if (visit->slept + expecting && !run.threaded) POKE(own->asleep, 0);
    if (!wait->at_gate) ring_partners(wait);
    return error;
}
