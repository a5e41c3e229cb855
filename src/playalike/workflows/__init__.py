"""Whole jobs, from logs or a game to an output directory."""
