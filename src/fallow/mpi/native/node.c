/* The memory that a node's ranks share, and the bells by which they wake each other. */
#include "library.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/shm.h>
#include <sys/syscall.h>

/* A rank that cannot share works alone in this. */
static Node alone;
Node *node = &alone;
Seat *own = alone.seats;
static uint64_t first_tick;
static int64_t first_time;

/* The processor's counter is read faster than the clock. It serves only where the kernel trusts it too. */
static uint64_t read_tick(int64_t *time) {
    uint64_t tick = 0;
#ifdef __x86_64__
    char source[8] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    bool trusted = file && fgets(source, sizeof source, file) && !strcmp(source, "tsc\n");
    if (file) fclose(file);
    for (int64_t tries = 0, closest = SECOND; trusted && tries < 5; tries++) {
        int64_t before = read_clock(CLOCK_MONOTONIC);
        uint64_t read = __builtin_ia32_rdtsc();
        int64_t took = read_clock(CLOCK_MONOTONIC) - before;
        if (took < closest) closest = took, tick = read, *time = before + took / 2;
    }
#else
    (void)time;
#endif
    return tick;
}

void time_ticks(void) { first_tick = read_tick(&first_time); }

static void set_clock(Node *fresh) {
    int64_t time = 0;
    uint64_t tick = read_tick(&time);
    fresh->token = mix((uint64_t)read_clock(CLOCK_REALTIME), (uint64_t)getpid());
    fresh->first_tick = first_tick;
    if (first_tick && time - first_time > MS && (int64_t)(tick - first_tick) > time - first_time)
        fresh->tick_scale = (uint64_t)(((__uint128_t)(time - first_time) << 64) / (tick - first_tick));
}

static Node *attach(int id) {
    struct shmid_ds status;
    if (shmctl(id, IPC_STAT, &status) || status.shm_segsz != sizeof(Node)) return NULL;
    void *memory = shmat(id, NULL, 0);
    return memory == (void *)-1 ? NULL : memory;
}

/* Each rank offers a segment, and all take the first. It is marked for removal at once, so that it ends with the
 * last rank however that ends. Linux lets others attach to it until then. */
static Node *shared_node(void) {
    int offered = shmget(IPC_PRIVATE, sizeof(Node), 0600), id;
    Node *mine = attach(offered);
    shmctl(offered, IPC_RMID, NULL);
    if (!mine) return NULL;
    set_clock(mine);
    char name[128], address[64];
    uint64_t token;
    snprintf(name, sizeof name, "node-%s", header.node);
    snprintf(address, sizeof address, "%d-%lx", offered, mine->token);
    if (!first_to_say(name, address, sizeof address) || sscanf(address, "%d-%lx", &id, &token) != 2) return mine;
    Node *first = token == mine->token ? NULL : attach(id);
    bool genuine = first && first->token == token;
    if (first) shmdt(genuine ? mine : first);
    return genuine ? first : mine;
}

void join_node(void) {
    gethostname(header.node, sizeof header.node - 1);
    Node *shared = shared_node();
    int seat = shared ? shared->taken++ : SEATS;
    if (seat < SEATS) node = shared;
    else set_clock(node), seat = node->taken++;
    own = &node->seats[seat];
    own->rank_plus_1 = run.rank + 1;
    node->joined++;
    header.clock = (int64_t)node->token;
}

/* The fence pairs with the one in expect_bell: either the sleeper sees what was done, or this sees the sleeper. */
void ring_seat(int index) {
    Seat *seat = &node->seats[index];
    atomic_thread_fence(memory_order_seq_cst);
    if (!PEEK(seat->asleep) || !atomic_exchange(&seat->asleep, 0)) return;
    POKE(seat->rung_at, now());
    seat->bell++;
    syscall(SYS_futex, &seat->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void ring_each_watcher(void) {
    atomic_thread_fence(memory_order_seq_cst);
    if (!PEEK(own->watched) || !atomic_exchange(&own->watched, 0)) return;
    for (int word = 0; word * 64 < MIN(node->taken, SEATS); word++)
        for (uint64_t bits = atomic_exchange(&own->watchers[word], 0); bits; bits &= bits - 1)
            ring(word * 64 + __builtin_ctzll(bits));
}

/* The caller must poll once more between this and its sleep. */
uint32_t expect_bell(const short *seats, int count) {
    uint32_t bell = own->bell;
    long index = own - node->seats;
    own->asleep = 1;
    for (int nth = 0; nth < count; nth++) {
        node->seats[seats[nth]].watchers[index / 64] |= UINT64_C(1) << index % 64;
        node->seats[seats[nth]].watched = 1;
    }
    atomic_thread_fence(memory_order_seq_cst);
    return bell;
}

bool sleep_until_rung(uint32_t bell, int64_t longest) {
    int kept = errno;
    struct timespec timeout = {longest / SECOND, longest % SECOND};
    syscall(SYS_futex, &own->bell, FUTEX_WAIT, bell, &timeout, NULL, 0);
    errno = kept;
    return own->bell != bell;
}
