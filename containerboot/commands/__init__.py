"""What a person runs beside the entrypoint."""
