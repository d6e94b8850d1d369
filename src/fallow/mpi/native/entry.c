/* The exported wrappers, and the one path that all of them take. */
#include "library.h"

#define CALL(name_, fortran, ...) {.name = "MPI_" #name_, .kind = __VA_ARGS__},
#define BIG CALL
const Call calls[CALLS] = {
#include "calls.h"
};

/* MPI calls its own public functions, and those calls are not the program's. */
static THREAD_LOCAL bool inside;
static THREAD_LOCAL const void *fortran_caller;
static THREAD_LOCAL const Word *fortran_words;

/* A cleanup, because an error handler may throw. */
static void step_out(Visit *visit) {
    if (visit->slept) let_guests_run(false), roam();
    inside = false;
}

static int carry_out(Visit *visit) {
    switch (visit->call->kind) {
    case SEND: case RECEIVE: case EXCHANGE: case REPLACE: return transfer(visit);
    case POST: case RESTART: return post(visit);
    case WAIT: return complete(visit);
    case TEST: return test_once(visit);
    default: return collective(visit);
    }
}

static int intercept(const Call *call, Function real, bool big, const Word *words, const void *caller) {
    if (call->kind == ABORT && PEEK(run.active)) write_ledger(ABORTED);
    if (inside || call->kind == ABORT || !(PEEK(run.active) || call->kind == START)) return apply(real, words);
    __attribute__((cleanup(step_out))) Visit visit = {.call = call, .real = real, .words = words, .big = big};
    inside = true;
    if (call->kind == START) return start_run(&visit);
    if (call->kind == CONTROL) {
        pause_resting((int)words[0] == 0);
        forget_block();
        return apply(real, words);
    }
    visit.given = fortran_caller ? fortran_words : words;
    visit.site = find_site(call, fortran_caller ? fortran_caller : caller);
    if (visit.site->in_mpi4py && (caller = python_instruction())) visit.site = find_site(call, caller);
    visit.start = now();
    enter(&visit);
    if (run.strategy == ADAPTIVE) leave_sleepers_core();
    look_before(&visit);
    if (call->kind == FINISH) return finish_run(&visit);
    int error = carry_out(&visit);
    if (!visit.end) visit.end = now();
    look_after(&visit);
    leave(&visit);
    if (!one_node()) keep_timing_polls(&visit);
    if (run.strategy == ADAPTIVE) pace_guests(&visit);
    return error;
}

static Function resolve(_Atomic Function *known, const char *name) {
    Function function = next_function(name);
    POKE(*known, function);
    if (function) return function;
    fprintf(stderr, "fallow: the program calls %s, which its MPI lacks. Name that MPI's compiler with --mpicc.\n",
            name);
    abort();
}

#define WRAPPER(symbol, body)                                                                                       \
    __attribute__((visibility("default"))) int wrap_##symbol(                                                       \
        Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) __asm__(#symbol);             \
    int wrap_##symbol(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k,       \
                      Word l, Word m) {                                                                             \
        static _Atomic Function known;                                                                              \
        const Word words[WORDS] = {a, b, c, d, e, f, g, h, i, j, k, l, m};                                          \
        const void *caller = __builtin_return_address(0);                                                           \
        Function real = PEEK(known) ?: resolve(&known, #symbol);                                                    \
        return body;                                                                                                \
    }

/* Fortran's bindings call MPI_ or PMPI_ functions, so their wrappers only have to say where the call came from. */
static int from_fortran(Function real, const Word *words, const void *caller) {
    const void *outer = fortran_caller;
    if (!outer) fortran_caller = caller, fortran_words = words;
    int result = apply(real, words);
    fortran_caller = outer;
    return result;
}

#define IN_C(id, symbol, big)                                          \
    WRAPPER(symbol, intercept(&calls[id], real, big, words, caller))   \
    WRAPPER(P##symbol, intercept(&calls[id], real, big, words, caller))
#define IN_FORTRAN(symbol) WRAPPER(symbol, from_fortran(real, words, caller))
#define CALL(name, fortran, ...)         \
    IN_C(ID_##name, MPI_##name, false)   \
    IN_FORTRAN(mpi_##fortran##_) IN_FORTRAN(mpi_##fortran##_f08_) IN_FORTRAN(mpi_##fortran##_f08ts_)

/* mpi4py calls a large-count form wherever it finds one, so none may be offered that the MPI lacks. */
#if MPI_VERSION >= 4
#define BIG(name, fortran, ...) CALL(name, fortran, __VA_ARGS__) IN_C(ID_##name, MPI_##name##_c, true)
#else
#define BIG CALL
#endif
#include "calls.h"
