"""Durable files: atomic replacement, appends, SQLite transactions and array archives."""
