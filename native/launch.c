/*
 * The image's containerboot. It does what containerboot/init.py does for a package that pip installed, in 0.1 MiB and
 * not 3. It also blocks the stop signals before Python starts: the kernel drops one that PID 1 is not ready for.
 * And it has the network closed first, if the variables may want the kill switch.
 */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "become.h"

#ifndef PYTHON_ENTRYPOINT
#define PYTHON_ENTRYPOINT "/opt/containerboot/bin/containerboot"
#endif
#ifndef CLOSE_FIRST
#define CLOSE_FIRST "/opt/containerboot/close_first.sh"
#endif

/* As close_first in features/kill_switch/__init__.py. The script decides; this only spares most starts a shell. */
static void close_first(void) {
    const char *flags = getenv("TS_EXTRA_ARGS");
    int has_own_config = getenv("TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR") && !getenv("TS_INTERNAL_APP");
    if (!getenv("CONTAINERBOOT_KILL_SWITCH") && !(flags && strstr(flags, "-exit-node")) && !has_own_config)
        return;
    pid_t shell = fork();
    if (!shell) {
        if (freopen("/dev/null", "w", stderr))
            execl("/bin/sh", "sh", CLOSE_FIRST, (char *)NULL);
        _exit(1);
    }
    if (shell > 0)
        waitpid(shell, NULL, 0);
}

static int reap_until_exit_of(pid_t supervisor, const sigset_t *awaited) {
    for (;;) {
        int number, status;
        if (sigwait(awaited, &number))
            continue;
        if (number != SIGCHLD)
            kill(supervisor, number);
        /* Signals merge, so one may stand for many children. */
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == supervisor)
                return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
}

int main(int argc, char **argv) {
    const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGCHLD};
    sigset_t awaited;
    sigemptyset(&awaited);
    for (size_t each = 0; each < sizeof numbers / sizeof *numbers; each++)
        sigaddset(&awaited, numbers[each]);
    sigprocmask(SIG_BLOCK, &awaited, NULL);
    if (argc == 1)
        close_first();
    /* With arguments, Python runs a command or becomes another program. If the fork fails, Python is PID 1. */
    if (argc == 1 && getpid() == 1) {
        signal(SIGCHLD, SIG_DFL); /* If it came ignored, no child would leave an exit status. */
        pid_t supervisor = fork();
        if (supervisor > 0)
            return reap_until_exit_of(supervisor, &awaited);
    }
    return become(PYTHON_ENTRYPOINT, argv);
}
