/* What the parts of the library share. docs/mpi.md says how they work together. All times are nanoseconds. */
#pragma once
#define _GNU_SOURCE
#include <limits.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "record.h"

#define US INT64_C(1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#define PEEK(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define POKE(variable, value) atomic_store_explicit(&(variable), value, memory_order_relaxed)

/* On 64-bit Linux each argument of an MPI call fills one word, and the caller clears the stack. So one signature
 * passes on any call unchanged, even to an MPI whose handles have another type than those of this build. */
typedef uintptr_t Word;
enum { WORDS = 13 };
typedef int (*Function)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
_Static_assert(sizeof(Word) == 8, "Fallow needs a 64-bit machine");

static inline int apply(Function f, const Word *a) {
    return f(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]);
}

/* For the calls that the library makes in place of another. */
typedef int (*ShortFunction)(Word, Word, Word, Word, Word, Word, Word);

/* The collectives come last: up to FROM_ROOT those in which ranks can sleep, then those in which some can. */
typedef enum {
    START, FINISH, ABORT, CONTROL, SEND, RECEIVE, EXCHANGE, REPLACE, POST, RESTART, WAIT, TEST,
    ALL_MEET, FROM_ROOT, TO_ROOT, FROM_SOME, FROM_BELOW, COLLECTIVE, WINDOW
} Kind;

#define CALL(name, ...) ID_##name,
#define BIG CALL
enum {
#include "calls.h"
    CALLS
};

typedef struct {
    const char *name;
    Kind kind;
    uint8_t comm, peer, count, counts, type, request, flag, child, twin;
} Call;
extern const Call calls[CALLS];

/* A place in the program that makes one call: what is written about it, and what has been learnt. */
typedef struct {
    SiteRecord record;
    const void *address;
    const Call *call;
    int thinning;
    _Atomic int64_t usual_wait, last_exit;
    _Atomic int unrung, calls_to_poll;
    bool in_mpi4py;
    /* polling.c: when the program's loop is next examined, and the pause after that if it does more than test. */
    _Atomic int64_t examine_at, examine_pause;
    /* threads.c: recent calls' time, the CPU time of this thread and of the others in them, and what that shows. */
    _Atomic int64_t look_at, looked, own_cpu, others_cpu;
    _Atomic bool is_busy;
} Site;

/* One call in progress. */
typedef struct {
    const Call *call;
    Function real;
    const Word *words;
    /* The program's own arguments, which differ from `words` in Fortran. */
    const Word *given;
    bool big, is_sleepable;
    Site *site;
    int64_t start, end, waited, slept;
    /* Clocks at `looked_at`, if `own_cpu` is not 0. */
    int64_t looked_at, own_cpu, others_cpu;
} Visit;
#define ARGUMENT(visit, role) ((visit)->words[(visit)->call->role - 1])

/* symbols.c: the real MPI. Nothing links to it, so that the library loads into any process. */
#define OWN_CALLS(X) \
    X(Comm_rank) X(Comm_size) X(Comm_group) X(Comm_test_inter) X(Comm_create_keyval) X(Comm_get_attr) \
    X(Comm_set_attr) X(Group_translate_ranks) X(Group_free) X(Type_size) X(Query_thread) X(Iprobe) X(Test) X(Wait) \
    X(Cancel) X(Iallreduce) X(Pack) X(Pack_size) X(Get_library_version) X(Comm_get_errhandler) X(Errhandler_free)
#define DECLARE(name) __typeof__(&PMPI_##name) name;
extern struct Mpi {
    OWN_CALLS(DECLARE)
    MPI_Comm world, self, no_comm;
    MPI_Datatype int64, packed, no_type;
    MPI_Op max;
    MPI_Request no_request;
} mpi;
Function next_function(const char *name);
bool is_ours(const void *symbol);
ShortFunction real_call(int id, bool big);
bool bind_mpi(char version[MPI_MAX_LIBRARY_VERSION_STRING]);

/* life.c: from MPI_Init to MPI_Finalize. */
typedef enum { WATCH, SLEEP, ADAPTIVE } Strategy;
extern struct Run {
    _Atomic bool active, paused, one_sided;
    bool threaded, all_loaded;
    int rank, size;
    char folder[PATH_MAX];
    Strategy strategy;
    int64_t budget_ppm, spin, nap;
} run;
int start_run(Visit *visit);
int finish_run(Visit *visit);

/* shutdown.c: ending a hang of MPICH in MPI_Finalize. */
void announce_shutdown(void);

/* launch.c: what the ranks of one launch agree on, through the folder that they share. */
bool claim_rank(const char *runs);
bool first_to_say(const char *name, char *value, size_t size);
bool all_ranks_loaded(void);

/* node.c: the memory that a node's ranks share. */
enum { SEATS = 1024, CORES = 1024, BOARDS = 61, NOWHERE = -1, ANYWHERE = -2, NOBODY = -3 };
typedef struct {
    _Alignas(64) _Atomic uint32_t bell, asleep, watched;
    _Atomic int rank_plus_1;
    _Atomic int64_t rung_at;
    _Alignas(64) _Atomic int64_t poll_start;
    _Alignas(64) _Atomic int64_t computed;
    /* In collectives that some may leave early: the rank's threads that are held at a gate, and those past it. */
    _Alignas(64) _Atomic int held, inside;
    _Alignas(64) _Atomic uint64_t watchers[SEATS / 64], arrivals[BOARDS];
} Seat;
typedef struct {
    uint64_t token, first_tick, tick_scale;
    _Atomic int taken, joined, has_large_guest;
    _Atomic int64_t closed_until;
    _Alignas(64) _Atomic int held;
    /* The seat that each core belongs to, plus 1. */
    _Alignas(64) _Atomic short owners[CORES];
    Seat seats[SEATS];
} Node;
extern Node *node;
extern Seat *own;
void time_ticks(void);
void join_node(void);
void ring_seat(int seat);
void ring_each_watcher(void);
uint32_t expect_bell(const short *seats, int count);
bool sleep_until_rung(uint32_t bell, int64_t longest);

static inline void ring(int seat) {
    if (run.strategy == ADAPTIVE && seat >= 0) ring_seat(seat);
}

/* Wakes the ranks that wait for this one, which may need its part in a transfer. */
static inline void ring_watchers(void) {
    if (run.strategy == ADAPTIVE) ring_each_watcher();
}

static inline bool one_node(void) { return PEEK(node->joined) == run.size; }

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* The same on all ranks of a node. */
static inline int64_t now(void) {
#ifdef __x86_64__
    if (node->tick_scale)
        return (int64_t)((__uint128_t)(__builtin_ia32_rdtsc() - node->first_tick) * node->tick_scale >> 64);
#endif
    return read_clock(CLOCK_MONOTONIC);
}

static inline uint64_t mix(uint64_t a, uint64_t b) {
    a = (a ^ a >> 31 ^ b * 0x9e3779b97f4a7c15u) * 0xbf58476d1ce4e5b9u;
    a = (a ^ a >> 29) * 0x94d049bb133111ebu;
    return a ^ a >> 32;
}

/* comms.c: communicators, and the peers of requests. */
typedef struct {
    MPI_Comm handle;
    bool inter, certain;
    int rank, size;
    uint64_t key, collectives;
    int64_t unvoted, unvoted_time, votes_to_skip;
    _Atomic int joined, neighbours;
    short *seat_of, *seats;
} Comm;
int do_not_copy(MPI_Comm handle, int key, void *extra, void *from, void *to, int *copied);
void start_comms(void);
Comm *find_comm(MPI_Comm handle);
void name_comm(Comm *comm, const Comm *parent);
int seat_of_peer(const Comm *comm, int peer);
void note_request(MPI_Request request, int seat);
int seat_of_request(MPI_Request request);

/* waits.c: polling until something is done. */
typedef struct Wait {
    Visit *visit;
    int (*poll)(struct Wait *, int *done);
    void *subject;
    int requests, partner_count;
    bool unrung, at_gate;
    /* A wait with an `until` gives up then. */
    int64_t patience, until;
} Wait;
extern int64_t slow_poll;
void time_idle_poll(void);
void keep_timing_polls(const Visit *visit);
void add_partner(Wait *wait, int seat);
int await(Wait *wait);
int make_progress(void);
int64_t time_off_core(int64_t *behind, int64_t time);

/* polling.c: the program's own loops of tests. */
int test_once(Visit *visit);

/* bare_loop.c: whether such a loop does nothing else. */
bool is_bare_loop(const Visit *visit);

static inline int64_t as_count(const Visit *visit, Word count) { return visit->big ? (int64_t)count : (int)count; }

/* Negative for a type that MPI would refuse, so that the error comes from the program's own call. */
static inline int size_of(Word type) {
    int size;
    if (!type || (MPI_Datatype)type == mpi.no_type || mpi.Type_size((MPI_Datatype)type, &size)) return -1;
    return size == MPI_UNDEFINED ? INT_MAX : size;
}

/* messages.c and collectives.c: the calls themselves. */
int transfer(Visit *visit);
int post(Visit *visit);
int complete(Visit *visit);
void add_partners_of_requests(Wait *wait);
int collective(Visit *visit);
void announce_start(void);
void meet_to_finish(Visit *visit);

/* rest.c: when to sleep, and for how long. */
void pause_resting(bool paused);
bool may_ever_rest(void);
bool may_rest(int64_t time);
bool has_short_waits(const Site *site);
int64_t patience_at(const Site *site);
bool rest(Wait *wait, uint32_t bell, int64_t from, int64_t *nap);
void charge(int64_t delay);
void learn(Site *site, int64_t waited);

/* threads.c: whether the rank's other threads compute while one waits. */
void look_before(Visit *visit);
void look_meanwhile(Visit *visit);
void end_look(const Visit *visit);

/* The call ends only after this. On a crowded core, reading a CPU clock is where the kernel takes the core away, and
 * that time is not the program's work. */
static inline void look_after(Visit *visit) {
    if (!visit->own_cpu) return;
    end_look(visit);
    visit->own_cpu = 0, visit->end = now();
}

/* cores.c: the cores that are this rank's to offer. */
void claim_home(void);
void claim_threads_cores(void);
void stay_home(void);
void roam(void);
void leave_sleepers_core(void);

/* python.c: the line of Python that makes a call through mpi4py. */
void find_python(const char *runs);
const void *python_instruction(void);
bool python_line(char file[PATH_BYTES], int *line);

/* guests.c: the keeper, and when its guests may run. */
void start_keeper(const char *runs);
void brief_keeper(void);
void dismiss_keeper(void);
void wait_for_keeper(void);
void offer_core(int64_t nth, int core);
void let_guests_run(bool open);
bool offer_to_guests(int64_t slept);

/* budget.c: how much of the time guests may run. */
void pace_guests(const Visit *visit);
void forget_block(void);
void finish_trials(void);

/* profile.c */
extern Header header;
void open_ledger(void);
Site *find_site(const Call *call, const void *address);
int64_t overlap(void);
void enter(const Visit *visit);
void leave(const Visit *visit);
void note_meeting(const Visit *visit, const Comm *comm, bool all_met);
void note_polling(Site *site, int64_t from, int64_t to);
void note_time_without_core(void);
void write_ledger(Ending ending);
