"""Style-preserving improvement in continuous games, by column generation."""
