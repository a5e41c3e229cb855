"""Finite Markov decision processes, their semantics and their values."""
