/* Agreement through files. A message of the library's own would hang a job in which one rank has not loaded it. */
#include "library.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

static uint64_t mix_text(uint64_t hash, const char *text) {
    while (text && *text) hash = mix(hash, (unsigned char)*text++);
    return hash;
}

/* MPICH's launcher names the launch only in the command line of the proxy at the other end of PMI_FD. */
static uint64_t hydra_launch(void) {
    const char *descriptor = getenv("PMI_FD");
    struct ucred proxy;
    socklen_t size = sizeof proxy;
    if (!descriptor || getsockopt(atoi(descriptor), SOL_SOCKET, SO_PEERCRED, &proxy, &size)) return 0;
    char path[64], *word = NULL;
    snprintf(path, sizeof path, "/proc/%d/cmdline", proxy.pid);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    uint64_t hash = 0;
    size_t room = 0;
    for (bool telling = false; getdelim(&word, &room, 0, file) > 0;) {
        if (telling) hash = mix_text(hash, word);
        telling = !strcmp(word, "--control-port") || !strcmp(word, "--pgid");
    }
    free(word);
    fclose(file);
    return hash;
}

static uint64_t launch_id(void) {
    uint64_t hydra = hydra_launch();
    const char *pmix = getenv("PMIX_NAMESPACE");
    return hydra  ? hydra
           : pmix ? mix_text(0, pmix)
                  : mix_text(mix_text(0, getenv("SLURM_JOB_ID")), getenv("SLURM_STEP_ID"));
}

static bool rank_path(char path[PATH_MAX], int rank) {
    return snprintf(path, PATH_MAX, "%s/%d.rank", run.folder, rank) < PATH_MAX;
}

/* A script may launch many times. Where the launches have the same id, the nth takes the nth folder. */
bool claim_rank(const char *runs) {
    char path[PATH_MAX];
    uint64_t id = launch_id();
    for (int nth = 0;; nth++) {
        snprintf(run.folder, sizeof run.folder, "%s/launch-%016lx-%d-%d", runs, id, run.size, nth);
        mkdir(run.folder, 0777);
        if (!rank_path(path, run.rank)) return false;
        int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file >= 0) return !close(file);
        if (errno != EEXIST) return false;
    }
}

static bool heard(const char *path, char *value, size_t size) {
    /* Opening the folder makes NFS forget that a name was missing. */
    int folder = open(run.folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) close(folder);
    ssize_t length = readlink(path, value, size - 1);
    if (length > 0) value[length] = 0;
    return length > 0;
}

/* Offers a value, unless it is empty, and replaces it by the first that was offered. A link is made atomically. */
bool first_to_say(const char *name, char *value, size_t size) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", run.folder, name) >= PATH_MAX) return false;
    return (*value && !symlink(value, path)) || heard(path, value, size);
}

static bool has_written(int rank) {
    char path[PATH_MAX];
    struct stat status;
    int file = rank_path(path, rank) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    bool written = file >= 0 && !fstat(file, &status) && status.st_size;
    if (file >= 0) close(file);
    return written;
}

/* The same answer on every rank. A rank writes its file after it has joined its node. */
bool all_ranks_loaded(void) {
    int64_t start = read_clock(CLOCK_MONOTONIC), patience = 5 * SECOND + run.size * MS;
    for (int seen = 0; !one_node();) {
        int64_t waited = read_clock(CLOCK_MONOTONIC) - start;
        while (run.rank == 0 && seen < run.size && has_written(seen)) seen++;
        char verdict[8] = "";
        if (seen == run.size) strcpy(verdict, "all");
        if (waited > patience) strcpy(verdict, "some");
        if (first_to_say("loaded", verdict, sizeof verdict)) return !strcmp(verdict, "all");
        if (waited > 2 * patience) return false;
        usleep((useconds_t)(200 + waited / US / 8));
    }
    return true;
}
