"""Adapters between agents and Gymnasium, PettingZoo and Stable-Baselines3."""
