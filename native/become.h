/* Handing over to our Python program, which is not there if someone has copied only a program in C. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Returns the exit code if that fails. */
static int become(const char *script, char **argv) {
    execv(script, argv);
    fprintf(stderr,
            "containerboot: %s cannot be run: %s. This program needs /opt/containerboot from its image, and Debian 13's"
            " python3. Copy the first and install the second, as examples/images/into-an-app.Dockerfile does.\n",
            script, strerror(errno));
    return 1;
}
