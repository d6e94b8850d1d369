/* Preloaded, it lets each process trace only its descendants, as Yama's ptrace_scope=1 does, and the kernel enforces it.
 * Landlock lets a process trace only those in its own domain or one nested in it, so every process enters a new one. */
#include <linux/landlock.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void enter_domain(void) {
    unsigned long long handled = LANDLOCK_ACCESS_FS_MAKE_BLOCK;
    int rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    syscall(SYS_landlock_restrict_self, rules, 0);
    close(rules);
}

__attribute__((constructor)) static void start(void) {
    enter_domain();
    pthread_atfork(0, 0, enter_domain);
}
