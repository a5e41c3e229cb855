"""Model-agnostic policy evaluation, on held-out episodes and on fresh rollouts."""
