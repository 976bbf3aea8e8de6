"""Short-lived helper programs, run to their end."""

from collections.abc import Callable

from containerboot.base.errors import Shortage, Transient, shortage

TIMEOUT_SECONDS = 30


class Failed(Transient):
    def __init__(self, program: str, status: int, said: str) -> None:
        super().__init__(f"{program} exited with status {status}: {said}")
        self.status = status
        self.said = said


def run(argv: list[str], stdin: str = "", *, with_stderr: bool = False) -> str:
    """Run a program, and return what it printed. This blocks, so the event loop calls it from a thread."""
    return start(argv, stdin, with_stderr=with_stderr)()


def start(argv: list[str], stdin: str = "", *, with_stderr: bool = False) -> Callable[[], str]:
    """Start a program, and return the function that waits for its end and gives what it printed."""
    import subprocess

    try:
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except FileNotFoundError:
        raise Transient(f"{argv[0]} is not on PATH") from None
    except OSError as error:
        kind = Shortage if shortage(error) else Transient
        raise kind(f"{argv[0]} cannot be run: {shortage(error) or error.strerror}") from None

    def finish() -> str:
        with process:
            try:
                stdout, stderr = process.communicate(stdin.encode(), TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                raise Transient(f"{argv[0]} did not finish in {TIMEOUT_SECONDS} s") from None
        if process.returncode:
            said = " ".join(stderr.decode(errors="replace").split())[:300]
            raise Failed(argv[0], process.returncode, said)
        return (stdout + stderr if with_stderr else stdout).decode(errors="replace")

    return finish
