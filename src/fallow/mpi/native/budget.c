/* Guests also slow the program through caches and memory, which no clock on a single call shows. So one rank of
 * each node cuts the run into blocks, closes some of them to guests, compares the program's pace in neighbouring
 * blocks, and opens as many as the budget pays for. In a closed block the ranks spin, as they would without Fallow. */
#include "library.h"

#include <pthread.h>

#define SHORTEST_BLOCK (20 * MS)
#define LONGEST_CYCLE (300 * MS)
/* Some blocks stay closed, to notice a guest that turns harmful, and some open, to notice the opposite. Before any
 * trial, guests are taken to cost `slowdown`, give or take `doubt`. Only a large one can stream memory. */
typedef struct {
    double most_open, slowdown, doubt;
} Suspicion;
static const Suspicion SMALL = {0.99, 0, 0.01}, LARGE = {0.975, 0.02, 0.03};
/* A trial is taken to scatter by this much until there are several. */
static const double LEAST_OPEN = 0.02, SCATTER = 0.04;
static const double LARGEST_TRIAL = 0.5, MEMORY = 400;

static struct {
    const Site *anchor;
    int64_t start, spent, calls, length, closed_until;
    bool closed, last_closed;
    double last_pace, owed;
} block;
static double trials, sum, squares;
static _Atomic bool interrupted;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void forget_block(void) { interrupted = true; }

/* Other nodes' guests hide this node's effect on the wall clock. Its ranks' time in their own code still shows it. */
static int64_t time_spent(int64_t time) {
    if (one_node()) return time;
    int64_t computed = 0;
    for (int seat = 0; seat < MIN(node->taken, SEATS); seat++) computed += PEEK(node->seats[seat].computed);
    return computed;
}

static void add_trial(double open_pace, double closed_pace) {
    double slowdown = 2 * (open_pace - closed_pace) / (open_pace + closed_pace);
    slowdown = MAX(-LARGEST_TRIAL, MIN(slowdown, LARGEST_TRIAL));
    double kept = 1 - 1 / MEMORY;
    trials = trials * kept + 1, sum = sum * kept + slowdown, squares = squares * kept + slowdown * slowdown;
    header.trials++;
    header.trial_sum += (int64_t)(slowdown * 1e6);
    header.trial_squares += (int64_t)(slowdown * slowdown * 1e6);
}

/* Of a number up to 1, without linking the maths library into the program. */
static double square_root(double square) {
    double root = 1;
    for (int step = 0; step < 12; step++) root = (root + square / root) / 2;
    return root;
}

/* Suspicion closes more blocks, which brings more trials, which soon settle it. */
static double open_share(void) {
    static bool was_large;
    /* Trials from before a guest grew say nothing about it. */
    if (!was_large && PEEK(node->has_large_guest)) was_large = true, trials = sum = squares = 0;
    Suspicion prior = was_large ? LARGE : SMALL;
    double variance = (squares - sum * sum / MAX(trials, 1) + 4 * SCATTER * SCATTER) / (trials + 3);
    /* A block is in two trials, so a trial tells half as much as its number suggests. */
    double weight = 2 * variance / (prior.doubt * prior.doubt), budget = (double)run.budget_ppm / 1e6;
    double slowdown = (sum + weight * prior.slowdown) / (trials + weight);
    /* A large guest does not get the benefit of the doubt, or a few lucky trials would end the trying. */
    if (was_large) slowdown += prior.doubt * square_root(weight / (trials + weight));
    return slowdown * prior.most_open <= budget ? prior.most_open : MAX(LEAST_OPEN, budget / slowdown);
}

static void next_block(const Site *anchor, int64_t time, bool whole) {
    int64_t spent = time_spent(time), length = time - block.start;
    whole &= !block.closed || time <= block.closed_until;
    double pace = whole ? (double)(spent - block.spent) / (double)block.calls : 0;
    if (pace > 0 && block.last_pace > 0 && block.closed != block.last_closed)
        add_trial(block.closed ? block.last_pace : pace, block.closed ? pace : block.last_pace);
    if (block.anchor && !interrupted) {
        int64_t closed = block.closed ? MIN(length, block.closed_until - block.start) : 0;
        header.closed_time += closed, header.open_time += length - closed;
        block.length = length;
    }
    block.last_pace = pace, block.last_closed = block.closed;
    /* The dither keeps closed blocks out of step with any rhythm of the program. */
    block.owed += 1 - open_share();
    block.closed = block.owed > (double)(mix((uint64_t)time, 1) % 1024) / 1024;
    block.owed -= block.closed;
    block.closed_until = block.closed ? time + 4 * MAX(block.length, SHORTEST_BLOCK) : 0;
    POKE(node->closed_until, block.closed_until);
    block.anchor = anchor, block.start = time, block.spent = spent, block.calls = 0;
    interrupted = false;
}

/* Blocks start and end at the rarest site that keeps coming round, so that they hold whole cycles of the program. */
void pace_guests(const Visit *visit) {
    Site *site = visit->site;
    if (own != node->seats || visit->call->kind == TEST || PEEK(run.paused)) return;
    if (run.threaded && pthread_mutex_trylock(&lock)) return;
    int64_t time = visit->end, length = time - block.start;
    bool rarer = block.anchor && site->record.calls >= 4 && 3 * site->record.calls < 2 * block.anchor->record.calls &&
                 time - PEEK(site->last_exit) < LONGEST_CYCLE;
    POKE(site->last_exit, time);
    block.calls++;
    if (site == block.anchor && length >= SHORTEST_BLOCK && !interrupted) next_block(site, time, true);
    else if (!block.anchor || rarer || interrupted || length > MAX(LONGEST_CYCLE, 4 * block.length))
        next_block(site, time, false);
    if (run.threaded) pthread_mutex_unlock(&lock);
}
