"""Calibrated identification of players from their actions."""
