"""The command-line interface. Each command parses arguments, calls one workflow, and prints."""
