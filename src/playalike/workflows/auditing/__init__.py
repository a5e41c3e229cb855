"""Paired rollouts in a real game, audit statistics and storage, and the promotion ledger."""
