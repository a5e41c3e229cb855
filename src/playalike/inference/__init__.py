"""Latent-variable models: HMMs, POMDPs and player identification."""
