/*
 * The image's containerbootctl. It answers a plain `health` itself, since a probe runs all day and inside the
 * container's limits, and leaves every other command to Python. The answers are those of commands/health.py.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "become.h"

#ifndef PYTHON_COMMANDS
#define PYTHON_COMMANDS "/opt/containerboot/bin/containerbootctl"
#endif
#define TIMEOUT_SECONDS 5

/* Where tailscaled listens, or NULL if it takes our settings' reader to tell. */
static const char *daemon_socket(void) {
    const char *arguments = getenv("TS_TAILSCALED_EXTRA_ARGS"), *path = getenv("TS_SOCKET");
    if (arguments && strstr(arguments, "-socket"))
        return NULL;
    if (!path || !*path)
        return "/tmp/tailscaled.sock";
    for (const char *each = path; *each; each++)
        if (*each <= ' ' || *each > '~' || *each == '"' || *each == '\'')
            return NULL;
    return strlen(path) + sizeof ".boot" <= sizeof((struct sockaddr_un){0}).sun_path ? path : NULL;
}

/* Prints why the entrypoint has failed, if our own user left a note of that. */
static int print_failure(const char *socket_path) {
    char path[128], *line = NULL;
    size_t room = 0;
    struct stat found;
    snprintf(path, sizeof path, "%s.failed", socket_path);
    if (lstat(path, &found) || !S_ISREG(found.st_mode) || found.st_uid != geteuid() || !found.st_size)
        return 0;
    FILE *note = fopen(path, "r");
    while (note && getline(&line, &room, note) > 0)
        printf("containerboot has failed: %.*s\n", (int)strcspn(line, "\n"), line);
    return note != NULL;
}

/* Returns the exit code, or -1 if Python is to look for an entrypoint whose socket a wrapper script has chosen. */
static int health(const char *socket_path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    snprintf(address.sun_path, sizeof address.sun_path, "%s.boot", socket_path);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (!connect(connection, (struct sockaddr *)&address, sizeof address) &&
        send(connection, "health", strlen("health"), MSG_NOSIGNAL) > 0) {
        FILE *answer = fdopen(connection, "r");
        char *line = NULL;
        size_t room = 0;
        errno = 0;
        ssize_t size = answer ? getline(&line, &room, answer) : 0;
        if (size > 0 && line[size - 1] == '\n') {
            fputs(line, stdout);
            return strcmp(line, "ok\n") != 0;
        }
    }
    if (errno == EACCES)
        printf("%s belongs to another user. Run this as the user that the container runs as.\n", address.sun_path);
    else if (errno == EAGAIN)
        printf("containerboot did not answer in %d s. Read the container's log.\n", TIMEOUT_SECONDS);
    else if (print_failure(socket_path))
        return 1;
    else if (!getenv("TS_SOCKET") || !*getenv("TS_SOCKET"))
        return -1;
    else
        printf("containerboot is not running here: nothing answers on %s."
               " Run this inside its container, with the same TS_SOCKET.\n", address.sun_path);
    return 1; /* Docker reserves every other code. */
}

int main(int argc, char **argv) {
    const char *socket_path = daemon_socket();
    int code = argc == 2 && !strcmp(argv[1], "health") && socket_path ? health(socket_path) : -1;
    return code >= 0 ? code : become(PYTHON_COMMANDS, argv);
}
