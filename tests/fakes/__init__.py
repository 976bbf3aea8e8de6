"""Stand-ins for all that the entrypoint talks to. They live in the test's process: start with sandbox.py."""
