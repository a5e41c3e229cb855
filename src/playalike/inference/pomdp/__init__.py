"""POMDPs: belief filtering, bisimulation, predictive state representations and minimal memory."""
