"""`make release`. It needs only the standard library."""
