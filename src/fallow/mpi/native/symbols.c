/* Finding the real MPI in the process, and checking that it is the one this library was built for. */
#include "library.h"

#include <dlfcn.h>
#include <link.h>

struct Mpi mpi;

typedef struct {
    int wanted;
    char path[PATH_MAX];
} Loaded;

static int nth_path(struct dl_phdr_info *module, size_t size, void *data) {
    (void)size;
    Loaded *loaded = data;
    if (loaded->wanted--) return 0;
    snprintf(loaded->path, sizeof loaded->path, "%s", module->dlpi_name);
    return 1;
}

bool is_ours(const void *symbol) {
    Dl_info theirs, ours;
    return dladdr(symbol, &theirs) && dladdr(&mpi, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

/* Python loads MPI with local scope, where RTLD_NEXT does not look. */
static void *next_symbol(const char *name) {
    void *symbol = dlsym(RTLD_NEXT, name);
    for (int nth = 1; !symbol; nth++) {
        Loaded loaded = {.wanted = nth};
        if (!dl_iterate_phdr(nth_path, &loaded)) break;
        void *module = dlopen(loaded.path, RTLD_LAZY | RTLD_NOLOAD);
        if (!module) continue;
        symbol = dlsym(module, name);
        if (symbol && is_ours(symbol)) symbol = NULL;
        dlclose(module);
    }
    return symbol;
}

Function next_function(const char *name) { return (Function)next_symbol(name); }

ShortFunction real_call(int id, bool big) {
    static _Atomic ShortFunction known[CALLS][2];
    ShortFunction function = PEEK(known[id][big]);
    if (!function) {
        char name[64];
        snprintf(name, sizeof name, "P%s%s", calls[id].name, big ? "_c" : "");
        POKE(known[id][big], function = (ShortFunction)next_symbol(name));
    }
    return function;
}

/* The program may hold its own copy of a variable, which is then the one that counts. */
static void *variable(const char *name) {
    void *symbol = dlsym(RTLD_DEFAULT, name);
    return symbol ? symbol : next_symbol(name);
}

#ifdef OPEN_MPI
#define HANDLE(constant, name) variable("ompi_" name)
#else
#define HANDLE(constant, name) constant
#endif

static bool same_interface(void) {
    Dl_info real;
    if (!dladdr((void *)mpi.Test, &real) || strstr(real.dli_fname, "libmpi_abi")) return false;
    bool open_mpi = variable("ompi_mpi_comm_world");
#ifdef OPEN_MPI
    return open_mpi;
#else
    return !open_mpi;
#endif
}

bool bind_mpi(char version[MPI_MAX_LIBRARY_VERSION_STRING]) {
    bool whole = true;
#define BIND(name) whole &= (mpi.name = (__typeof__(mpi.name))next_symbol("PMPI_" #name)) != NULL;
    OWN_CALLS(BIND)
    /* Another MPI may write a longer text than this one's limit. */
    static char text[16384];
    int length;
    if (mpi.Get_library_version) mpi.Get_library_version(text, &length);
    snprintf(version, MPI_MAX_LIBRARY_VERSION_STRING, "%.*s", (int)MIN(strcspn(text, ",\n"), 120), text);
    if (!whole || !same_interface()) return false;
    mpi.world = HANDLE(MPI_COMM_WORLD, "mpi_comm_world");
    mpi.self = HANDLE(MPI_COMM_SELF, "mpi_comm_self");
    mpi.no_comm = HANDLE(MPI_COMM_NULL, "mpi_comm_null");
    mpi.int64 = HANDLE(MPI_INT64_T, "mpi_int64_t");
    mpi.packed = HANDLE(MPI_PACKED, "mpi_packed");
    mpi.no_type = HANDLE(MPI_DATATYPE_NULL, "mpi_datatype_null");
    mpi.max = HANDLE(MPI_MAX, "mpi_op_max");
    mpi.no_request = HANDLE(MPI_REQUEST_NULL, "request_null");
    return true;
}
