"""TD-MTP: tensor planning in a latent model trained by temporal differences. It requires JAX."""
