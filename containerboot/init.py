"""The duties of PID 1, kept in a process of their own so that reaping never steals the supervisor's children.

In the image, native/launch.c is PID 1 and does the same.
"""

import os
import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def become_supervisor() -> None:
    """Return in the process that does the work, with stop signals blocked until it is ready for them."""
    # The kernel drops a signal that PID 1 neither handles nor blocks.
    signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGCHLD))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it came ignored, no child would leave an exit status.
    if os.getpid() == 1 and (supervisor := os.fork()):
        os._exit(_reap_until_exit_of(supervisor))


def _reap_until_exit_of(supervisor: int) -> int:
    while True:
        number = signal.sigwait((*STOP_SIGNALS, signal.SIGCHLD))
        if number != signal.SIGCHLD:
            os.kill(supervisor, number)
            continue
        # Signals merge, so one may stand for many children.
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == supervisor:
                code = os.waitstatus_to_exitcode(reaped[1])
                return code if code >= 0 else 128 - code


def stop_is_pending() -> bool:
    return not signal.sigpending().isdisjoint(STOP_SIGNALS)


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def replace_with(argv: list[str]) -> int:
    """Become another program, as if we had never run. Returns the shell's code if that fails."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    unblock_signals()
    try:
        os.execvp(argv[0], argv)
    except (OSError, ValueError) as error:
        missing = not isinstance(error, OSError) or isinstance(error, FileNotFoundError)
        cause = "no such command. `containerbootctl --help` lists ours" if missing else getattr(error, "strerror", "")
        os.write(2, os.fsencode(f"containerboot: {argv[0]}: {cause}\n"))
        return 127 if missing else 126
