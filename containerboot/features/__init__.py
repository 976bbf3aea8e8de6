"""The parts of the entrypoint that settings turn on."""
