"""The entrypoint. Read entrypoint.py, preflight.py, supervisor.py and boot.py, in that order."""
