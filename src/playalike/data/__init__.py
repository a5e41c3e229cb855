"""The style file, and logs as a validated `Dataset`."""
