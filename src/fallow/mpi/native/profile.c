/* A rank's profile. It has a fixed size however long the run: time bins merge, and meetings are thinned. */
#include "library.h"

#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

enum { SITES = 1024, INDEX_BITS = 12, MODULES = 64, MEETINGS = 4096 };

Header header = {.magic = "FALLOWMP", .version = RECORD_VERSION, .bin_shift = 18};
static char modules[MODULES][PATH_BYTES];
/* Past the limit, each call has one more site for all its other places. */
static Site sites[SITES + CALLS];
static Site *_Atomic site_index[1 << INDEX_BITS];
static Meeting meetings[MEETINGS];
static Site *_Atomic open_site;
static _Atomic int64_t open_since, last_exit;
static atomic_flag busy = ATOMIC_FLAG_INIT;

static void lock(void) {
    while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire)) usleep(1);
}

static void unlock(void) { atomic_flag_clear_explicit(&busy, memory_order_release); }

typedef struct {
    Word address;
    char path[PATH_BYTES];
} Place;

static int find_module(struct dl_phdr_info *module, size_t size, void *data) {
    (void)size;
    Place *place = data;
    for (const ElfW(Phdr) *part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum; part++) {
        if (part->p_type != PT_LOAD || place->address - module->dlpi_addr - part->p_vaddr >= part->p_memsz) continue;
        char path[PATH_MAX];
        if (realpath(*module->dlpi_name ? module->dlpi_name : "/proc/self/exe", path))
            snprintf(place->path, PATH_BYTES, "%.*s", PATH_BYTES - 1, path);
        place->address -= module->dlpi_addr;
        return 1;
    }
    return 0;
}

static int64_t module_number(const char *path) {
    for (int64_t nth = 0; nth < header.modules; nth++)
        if (!strcmp(modules[nth], path)) return nth;
    if (!*path || header.modules == MODULES) return -1;
    strcpy(modules[header.modules], path);
    return header.modules++;
}

static Nature nature_of(Kind kind) {
    if (kind == POST || kind == RESTART) return IN_TRANSFER;
    if (kind == TEST) return IN_POLL;
    if (kind == ALL_MEET || kind == FROM_ROOT || kind == FINISH) return IN_GATED_COLLECTIVE;
    return kind > FROM_ROOT ? IN_COLLECTIVE : IN_WAIT;
}

static Site *_Atomic *slot_of(const Call *call, const void *address) {
    for (uint64_t at = ((Word)address + (Word)call) * 0x9e3779b97f4a7c15u >> (64 - INDEX_BITS);; at++) {
        Site *_Atomic *slot = &site_index[at % (1 << INDEX_BITS)];
        Site *site = atomic_load_explicit(slot, memory_order_acquire);
        if (!site || (site->address == address && site->call == call)) return slot;
    }
}

/* A stripped library names few of its functions, so a site there is told by its callers. Returns how many there are. */
static int find_callers(const void *address, Place callers[CALLERS]) {
    void *stack[32];
    int depth = backtrace(stack, 32), at = 0, count = 0;
    while (at < depth && stack[at] != address) at++;
    while (++at < depth && count < CALLERS) {
        callers[count] = (Place){.address = (Word)stack[at]};
        dl_iterate_phdr(find_module, &callers[count++]);
    }
    return count;
}

static Site *add_site(const Call *call, const void *address) {
    Place place = {.address = (Word)address};
    int line;
    if ((Word)address >> 63 && python_line(place.path, &line)) place.address = (Word)(int64_t)-line;
    else if ((Word)address >> 63) *place.path = 0;
    else if (address) dl_iterate_phdr(find_module, &place);
    Place callers[CALLERS];
    int caller_count = find_callers(address, callers);
    lock();
    Site *_Atomic *slot = slot_of(call, address), *site = *slot;
    if (!site && (header.sites < SITES || !address)) {
        site = &sites[header.sites++];
        site->address = address, site->call = call;
        site->in_mpi4py = !((Word)address >> 63) && strstr(place.path, "/mpi4py/");
        site->record = (SiteRecord){.nature = nature_of(call->kind), .offset = (int64_t)place.address};
        site->record.module = module_number(place.path);
        for (int nth = 0; nth < caller_count; nth++) {
            /* Half of the modules are kept for the sites themselves. */
            site->record.callers[nth][0] = header.modules < MODULES / 2 ? module_number(callers[nth].path) : -1;
            site->record.callers[nth][1] = (int64_t)callers[nth].address;
        }
        snprintf(site->record.call, sizeof site->record.call, "%s", call->name);
        *slot = site;
    }
    unlock();
    return site;
}

Site *find_site(const Call *call, const void *address) {
    Site *site = *slot_of(call, address);
    if (site && site->address == address && site->call == call) return site;
    if (header.sites < SITES || !address) site = add_site(call, address);
    else site = NULL;
    return site ? site : find_site(call, NULL);
}

static void merge_bins(int64_t *bins) {
    for (int bin = 0; bin < TIME_BINS; bin++) bins[bin] = bin < TIME_BINS / 2 ? bins[2 * bin] + bins[2 * bin + 1] : 0;
}

static bool has_room_until(const Header *of, int64_t time) { return (time - of->start) >> of->bin_shift < TIME_BINS; }

static void make_room_until(Header *of, int64_t time) {
    for (; !has_room_until(of, time); of->bin_shift++) merge_bins(of->waited), merge_bins(of->in_collectives);
}

static void spread(int64_t *bins, int64_t from, int64_t length) {
    int64_t shift = header.bin_shift;
    for (from = MAX(0, from - header.start); length > 0;) {
        int64_t bin = from >> shift, part = MIN(length, ((bin + 1) << shift) - from);
        bins[MIN(bin, TIME_BINS - 1)] += part, from += part, length -= part;
    }
}

/* Under 1 µs, under 3 µs, under 10 µs and so on. */
static void add_length(SiteRecord *record, int64_t length) {
    int class = 0;
    for (int64_t decade = US; class < LENGTH_CLASSES - 1 && length >= (class % 2 ? 3 * decade : decade); class++)
        decade *= class % 2 ? 10 : 1;
    record->counts[class]++;
    record->lengths[class] += length;
}

/* Returns how many were inside before. */
static int64_t count_threads(int change, int64_t time) {
    static int64_t inside, changed;
    lock();
    int64_t before = inside;
    if (time > changed) header.overlap += MAX(0, before - 1) * (time - changed), changed = time;
    inside += change;
    unlock();
    return before;
}

int64_t overlap(void) {
    if (run.threaded) count_threads(0, now());
    return header.overlap;
}

void enter(const Visit *visit) {
    POKE(open_since, visit->start);
    POKE(open_site, visit->site);
    int64_t others = run.threaded ? count_threads(1, visit->start) : 0;
    if (run.strategy == ADAPTIVE && !others && PEEK(last_exit))
        POKE(own->computed, PEEK(own->computed) + visit->start - PEEK(last_exit));
}

/* A loop of tests is one wait, which ends when a call is not part of it. */
static THREAD_LOCAL struct {
    Site *site;
    int64_t length, gap;
} polling;

void note_polling(Site *site, int64_t from, int64_t to) { polling.site = site, polling.gap = to - from; }

void leave(const Visit *visit) {
    SiteRecord *record = &visit->site->record;
    int64_t time = MAX(0, visit->end - visit->start) + polling.gap, waited = visit->waited + polling.gap;
    if (run.threaded) count_threads(-1, visit->end);
    POKE(last_exit, visit->end);
    POKE(open_site, NULL);
    /* A lock would stall until MPI's own writes have reached the peer. Without it, a copy is at most a call behind. */
    bool locks = run.threaded || !has_room_until(&header, visit->end);
    if (locks) lock(), make_room_until(&header, visit->end);
    record->calls++;
    record->time += time;
    if (PEEK(visit->site->is_busy)) record->busy += time;
    if (visit->is_sleepable) record->sleepable += time;
    if (polling.length && !polling.gap) add_length(&polling.site->record, polling.length), polling.length = 0;
    if (record->nature >= IN_GATED_COLLECTIVE) {
        add_length(record, time);
        spread(header.in_collectives, visit->start, time);
    } else if (waited > 0) {
        record->waited += waited;
        if (polling.gap) polling.length += waited;
        else add_length(record, waited);
        spread(header.waited, visit->start - polling.gap, waited);
    }
    if (locks) unlock();
    polling.gap = 0;
}

/* Whether a meeting is kept depends on its id alone, so all its ranks keep the same random ones. */
static bool is_kept(uint64_t id, const Site *site) { return __builtin_ctzll(id | UINT64_C(1) << 62) >= site->thinning; }

/* Halves the sites that have the most, so that a rare collective keeps all of its meetings. */
static void thin_meetings(void) {
    static int counts[SITES + CALLS];
    int most = 0, kept = 0;
    memset(counts, 0, sizeof counts);
    for (int nth = 0; nth < MEETINGS; nth++) {
        int count = ++counts[meetings[nth].site];
        most = MAX(most, count);
    }
    for (int site = 0; site < header.sites; site++) sites[site].thinning += 2 * counts[site] > most;
    for (int nth = 0; nth < MEETINGS; nth++)
        if (is_kept(meetings[nth].id, &sites[meetings[nth].site])) meetings[kept++] = meetings[nth];
    header.meetings = kept;
}

void note_meeting(const Visit *visit, const Comm *comm, bool all_met) {
    uint64_t id = mix(comm->key, comm->collectives);
    if (comm->size == 1 || !is_kept(id, visit->site)) return;
    lock();
    while (header.meetings == MEETINGS) thin_meetings();
    if (is_kept(id, visit->site))
        meetings[header.meetings++] =
            (Meeting){id, visit->start, visit->end, comm->size, (int16_t)(visit->site - sites), all_met};
    unlock();
}

static int64_t time_without_core(void) {
    long delay = 0;
    FILE *file = fopen("/proc/self/schedstat", "re");
    if (file && fscanf(file, "%*s %ld", &delay) != 1) delay = 0;
    if (file) fclose(file);
    return delay;
}

void note_time_without_core(void) {
    static int64_t at_start = -1;
    int64_t delay = time_without_core();
    if (at_start < 0) at_start = delay;
    header.off_core = delay - at_start;
}

static char *append(char *to, const void *data, size_t size) { return (char *)memcpy(to, data, size) + size; }

static size_t take_copy(Header *copy, Ending ending) {
    const Site *open = PEEK(open_site);
    header.open_site = open && ending == RUNNING ? open - sites : -1;
    header.open_since = PEEK(open_since);
    header.open_is_busy = open && PEEK(open->is_busy);
    header.ending = ending;
    header.end = ending == FINISHED ? PEEK(last_exit) : now();
    char *end = append((char *)copy, &header, sizeof header);
    make_room_until(copy, copy->end);
    end = append(end, modules, (size_t)header.modules * PATH_BYTES);
    for (int site = 0; site < header.sites; site++) end = append(end, &sites[site].record, sizeof(SiteRecord));
    return (size_t)(append(end, meetings, (size_t)header.meetings * sizeof(Meeting)) - (char *)copy);
}

/* The file is replaced whole, so a full disk or a kill leaves the one before. A signal handler may get here while
 * its own thread holds a lock, so no lock is waited for for long. */
void write_ledger(Ending ending) {
    static _Alignas(Header) char copy[sizeof header + sizeof modules + sizeof sites + sizeof meetings];
    static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
    int64_t limit = read_clock(CLOCK_REALTIME) + 10 * SECOND;
    if (pthread_mutex_timedlock(&writing, &(struct timespec){limit / SECOND, limit % SECOND})) return;
    if (ending != FINISHED) note_time_without_core();
    int tries = header.ending == RUNNING ? 10000 : 0;
    while (tries && atomic_flag_test_and_set(&busy)) tries--, usleep(20);
    size_t size = tries ? take_copy((Header *)copy, ending) : 0;
    if (tries) unlock();
    char path[PATH_MAX + 32], fresh[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%d.rank", run.folder, run.rank);
    snprintf(fresh, sizeof fresh, "%s/%d.fresh", run.folder, run.rank);
    int file = size ? open(fresh, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666) : -1;
    if (file >= 0) {
        bool whole = write(file, copy, size) == (ssize_t)size;
        if (close(file) || !whole || rename(fresh, path)) unlink(fresh);
    }
    pthread_mutex_unlock(&writing);
}

/* A rank that is killed, or hangs in a call, cannot write. This way it loses at most a fifth of its run, or a minute.
 */
static void *keep_writing(void *unused) {
    for (int64_t age = 0; header.ending == RUNNING;) {
        int64_t pause = MIN(MAX(age / 4, 500 * MS), 60 * SECOND);
        nanosleep(&(struct timespec){pause / SECOND, pause % SECOND}, NULL);
        age += pause;
        claim_threads_cores();
        write_ledger(RUNNING);
    }
    return unused;
}

void open_ledger(void) {
    header.rank = run.rank, header.size = run.size, header.start = now();
    write_ledger(RUNNING);
    sigset_t all, before;
    pthread_t writer;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&writer, NULL, keep_writing, NULL)) pthread_detach(writer);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
