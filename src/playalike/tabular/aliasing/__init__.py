"""Tests for state aliasing, and the finite-state memory that removes it.

A state is aliased if the history predicts a channel (the next state, termination, the reward or the
action) beyond the state and, for the first three, the action. A feature is a function of the
history; results call it a cue. A unit is an episode, or a block of a long one. In array shapes, N
is the number of steps in a `TransitionSample`, and S the number of nonterminal states.
"""
