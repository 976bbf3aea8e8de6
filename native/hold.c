/*
 * containerboot-hold COMMAND...: run an app only once the kill switch is in force in this network.
 *
 * An app can run before the entrypoint has closed the network, as when that network is the app's own. This
 * is the app's entrypoint instead. It is static, since it runs in the app's image, whatever that holds.
 */
#include <errno.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* An abstract socket belongs to one network and goes with its process, so it is never left from an earlier start.
 * Users' volumes keep old copies of this program, so the name never changes. See features/kill_switch/feature.py. */
#define NAME "\0containerboot-kill-switch"

static void stop(int number) { _exit(128 + number); }

static int is_released(void) {
    struct sockaddr_un address = {AF_UNIX, NAME};
    int probe = socket(AF_UNIX, SOCK_DGRAM, 0);
    int failed = connect(probe, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + sizeof NAME - 1);
    close(probe);
    return !failed;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("containerboot-hold: no command is given. Put the app's whole command line under `command:`.\n", stderr);
        return 2;
    }
    /* The kernel drops a signal that PID 1 does not handle. */
    signal(SIGTERM, stop);
    signal(SIGINT, stop);
    for (unsigned tries = 0; !is_released(); tries++) {
        if (tries == 50)
            fputs("containerboot-hold: waiting for a healthy node with an exit node and the kill switch in this network."
                  " Read the sidecar's log. If the sidecar was restarted alone, restart this container too.\n", stderr);
        nanosleep(&(struct timespec){0, 100000000}, NULL);
    }
    execvp(argv[1], argv + 1);
    int cause = errno;
    fprintf(stderr, "containerboot-hold: %s: %s\n", argv[1], strerror(cause));
    return cause == ENOENT ? 127 : 126;
}
