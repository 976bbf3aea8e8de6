"""What a person runs beside the entrypoint."""

NAMES = ("check", "doctor", "fleet", "health", "status", "why")  # Any other first word is a program to run.
