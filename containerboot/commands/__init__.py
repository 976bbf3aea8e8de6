"""What a person runs beside the entrypoint."""

NAMES = ("check", "doctor", "fleet", "health", "status")  # Any other first word is a program to run.
