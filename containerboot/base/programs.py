"""Short-lived helper programs, run to their end."""

from containerboot.base.errors import Shortage, Transient, shortage

TIMEOUT_SECONDS = 30


class Failed(Transient):
    def __init__(self, program: str, status: int, said: str) -> None:
        super().__init__(f"{program} exited with status {status}: {said}")
        self.status = status
        self.said = said


def run(argv: list[str], stdin: str = "", *, with_stderr: bool = False) -> str:
    """Run a program, and return what it printed. This blocks, so the event loop calls it from a thread."""
    import subprocess

    try:
        done = subprocess.run(argv, input=stdin.encode(), capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
    except FileNotFoundError:
        raise Transient(f"{argv[0]} is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise Transient(f"{argv[0]} did not finish in {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        kind = Shortage if shortage(error) else Transient
        raise kind(f"{argv[0]} cannot be run: {shortage(error) or error.strerror}") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise Failed(argv[0], done.returncode, said)
    return (done.stdout + done.stderr if with_stderr else done.stdout).decode(errors="replace")
