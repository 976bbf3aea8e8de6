"""One writer for each outside resource."""
