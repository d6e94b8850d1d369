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
static const double LARGEST_CONTROL = 0.5, MEMORY = 200;
/* More blocks are closed until the slowdown is known to this standard error, so that a short run can state a bound. */
static const double MOST_OPEN_AT_FIRST = 0.96, WANTED_ERROR = 0.0075;
/* A block is compared with this many before it, and as many after. */
enum { REACH = 4, WINDOW_BLOCKS = 2 * REACH + 1, FEWEST_TRIALS = 5 };

static struct {
    const Site *anchor;
    int64_t start, spent, calls, length, closed_until;
    bool closed;
    double owed;
} block = {.owed = 0.75};
/* The latest blocks. A pace of 0 is a gap. */
static struct {
    double pace;
    bool closed;
} window[WINDOW_BLOCKS];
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

static void add_trial(double slowdown) {
    double kept = 1 - 1 / MEMORY;
    trials = trials * kept + 1, sum = sum * kept + slowdown, squares = squares * kept + slowdown * slowdown;
    header.trials++;
    header.trial_sum += (int64_t)(slowdown * 1e6);
    header.trial_squares += (int64_t)(slowdown * slowdown * 1e6);
}

/* The middle block is a trial if most of its neighbours are of the other kind. Otherwise it is a control, which shows
 * how much trials scatter by chance. Dividing by the mean of all that are compared keeps chance from biasing either. */
static void judge_middle_block(void) {
    double pace = window[REACH].pace, paces[2] = {0}, counts[2] = {0};
    for (int nth = 0; nth < WINDOW_BLOCKS; nth++) {
        if (nth == REACH || window[nth].pace <= 0) continue;
        paces[window[nth].closed] += window[nth].pace, counts[window[nth].closed]++;
    }
    bool closed = window[REACH].closed, is_trial = counts[!closed] > counts[closed], kind = closed != is_trial;
    if (pace <= 0 || counts[kind] < 2) return;
    double faster = (paces[kind] / counts[kind] - pace) * (counts[kind] + 1) / (paces[kind] + pace);
    if (is_trial) return add_trial(closed ? faster : -faster);
    header.controls++;
    header.control_squares += (int64_t)(MIN(faster * faster, LARGEST_CONTROL * LARGEST_CONTROL) * 1e6);
}

static void add_block(double pace, bool closed) {
    memmove(window, window + 1, sizeof window - sizeof *window);
    window[WINDOW_BLOCKS - 1].pace = pace, window[WINDOW_BLOCKS - 1].closed = closed;
    judge_middle_block();
}

/* No block before this is compared with one after it. */
void finish_trials(void) {
    for (int nth = 0; nth < REACH; nth++) add_block(0, false);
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
    double by_chance = ((double)header.control_squares / 1e6 + 4 * SCATTER * SCATTER) / (double)(header.controls + 4);
    double variance = MAX(by_chance, (squares - sum * sum / MAX(trials, 1)) / MAX(trials - 1, 1));
    double weight = variance / (prior.doubt * prior.doubt), budget = (double)run.budget_ppm / 1e6;
    bool is_known = (double)header.trials >= MAX(FEWEST_TRIALS, by_chance / (WANTED_ERROR * WANTED_ERROR));
    double most_open = is_known ? prior.most_open : MOST_OPEN_AT_FIRST;
    double slowdown = (sum + weight * prior.slowdown) / (trials + weight);
    /* A large guest does not get the benefit of the doubt, or a few lucky trials would end the trying. */
    if (was_large) slowdown += prior.doubt * square_root(weight / (trials + weight));
    return slowdown * most_open <= budget ? most_open : MAX(LEAST_OPEN, budget / slowdown);
}

static int64_t longest_block(void) { return MAX(LONGEST_CYCLE, 4 * block.length); }

static void next_block(const Site *anchor, int64_t time, bool whole) {
    int64_t spent = time_spent(time), length = time - block.start;
    if (whole) add_block((double)(spent - block.spent) / (double)block.calls, block.closed);
    else finish_trials();
    if (block.anchor && !interrupted) {
        int64_t closed = block.closed ? MIN(length, block.closed_until - block.start) : 0;
        header.closed_time += closed, header.open_time += length - closed;
        /* One long stretch, as in a program's set-up, must not keep the next block waiting for its anchor. */
        block.length = MIN(length, longest_block() / 2);
    }
    /* The dither keeps closed blocks out of step with any rhythm of the program. */
    double closing = 1 - open_share();
    block.owed += closing;
    /* Where the program has no cycle, a closed block would tell nothing. It is closed there only to throttle. */
    bool may_close = whole || closing > 1 - MOST_OPEN_AT_FIRST;
    block.closed = may_close && block.owed > (double)(mix((uint64_t)time, 1) % 1024) / 1024;
    block.owed = MIN(block.owed - block.closed, 1);
    block.closed_until = block.closed ? time + longest_block() : 0;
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
    else if (!block.anchor || rarer || interrupted || length > longest_block())
        next_block(site, time, false);
    if (run.threaded) pthread_mutex_unlock(&lock);
}
