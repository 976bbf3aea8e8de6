"""A process that writes a log: a lab container, or the entrypoint among stand-ins."""


class Logged:
    """Needs `process` and `log_path`."""

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def last_line(self):
        return self.log.splitlines()[-1]

    @property
    def is_running(self):
        return self.process.poll() is None

    def has_logged(self, text, times):
        running = self.is_running
        found = self.log.count(text) >= times
        if not (found or running):
            raise RuntimeError(f"it ended without logging {text!r}:\n{self.log[-3000:]}")
        return found
