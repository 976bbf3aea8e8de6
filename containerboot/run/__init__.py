"""The entrypoint. Only this package knows all the parts."""
