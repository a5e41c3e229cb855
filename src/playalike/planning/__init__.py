"""Control with a simulator or a learned world model."""
