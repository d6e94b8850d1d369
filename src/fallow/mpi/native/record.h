/* A rank's file: a Header, then its modules, sites and meetings. ../records.py reads it. */
#pragma once
#include <stdint.h>

enum { RECORD_VERSION = 2, LENGTH_CLASSES = 16, TIME_BINS = 256, PATH_BYTES = 1024, CALLERS = 6 };
typedef enum { RUNNING, FINISHED, ABORTED, EXITED } Ending;
typedef enum { IN_TRANSFER, IN_WAIT, IN_POLL, IN_GATED_COLLECTIVE, IN_COLLECTIVE } Nature;

typedef struct {
    char magic[8];
    int64_t version, rank, size, ending, modules, sites, meetings;
    char node[72], library[128];
    /* Ranks with the same `clock` can compare their times. */
    int64_t clock, start, end;
    /* `overlap` is the time in MPI of threads beyond the first that was there. `off_core` is the time in which
     * the first thread was ready to run and had no core. */
    int64_t overlap, off_core, one_sided;
    /* The call that was in progress when this was written, or -1. */
    int64_t open_site, open_since;
    _Atomic int64_t sleeps, slept, delay;
    /* The trials of budget.c, on one rank of each node. Slowdowns are millionths. */
    int64_t trials, trial_sum, trial_squares, open_time, closed_time;
    int64_t bin_shift, waited[TIME_BINS], in_collectives[TIME_BINS];
    /* Version 1 lacks the rest. `controls` are trials among blocks of one kind. `slept_alone` is sleep with no guest to
     * use it, and `gating` the most that gates between nodes can have cost. `open_is_busy` says whether other threads
     * computed during the call in progress, and `last_meeting` is the id of the latest collective. */
    int64_t cores, controls, control_squares, slept_alone, gating, open_is_busy, last_meeting;
} Header;

/* A collective's waiting is only known once all ranks' files are read, so its `lengths` are those of whole calls.
 * For a line of Python, `module` is its file, and `offset` is the line's number, negated. */
typedef struct {
    char call[32];
    int64_t nature, module, offset, calls, time, waited;
    int64_t counts[LENGTH_CLASSES], lengths[LENGTH_CLASSES];
    /* Version 1 lacks the rest. `busy` is the part of `time` in which the rank's other threads computed. `sleepable` is
     * the part in calls that can sleep although their nature does not. `callers` led to the first call, innermost
     * first. Each is a module and an offset, which is 0 past the last. */
    int64_t busy, sleepable, callers[CALLERS][2];
} SiteRecord;

/* One rank's part in one collective. The `id` is the same on all its ranks. */
typedef struct {
    uint64_t id;
    int64_t start, end;
    int32_t size;
    int16_t site, all_met;
} Meeting;
