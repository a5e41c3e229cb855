"""Sampling-based model predictive control with tensor graphs."""
