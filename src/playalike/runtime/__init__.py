"""Deployed agents and their files. Loading and acting require only the standard library."""
