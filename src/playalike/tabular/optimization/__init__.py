"""Policy optimization under a drift budget, and its baselines."""
