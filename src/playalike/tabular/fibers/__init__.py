"""Policy optimization at zero drift, by one linear program for each state."""
