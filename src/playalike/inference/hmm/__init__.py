"""Hidden Markov models: filtering, smoothing, fitting and revisable evidence."""
