"""Estimation of transitions, rewards and behavior policies from counts.

In array shapes, S is the number of nonterminal states, A of actions, P of logged state-action pairs
("pairs"), N of steps, and C of entries in a `Counts`. State S is the terminal state.
"""
