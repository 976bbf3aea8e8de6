"""Pure functions from facts to what should be true."""
