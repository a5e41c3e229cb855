"""Audit the certificates of eight human cooks in the Overcooked-AI simulator.

Each episode has 1,200 ticks, as in the human trials. The agent's partner is the clone of the cook's
logged partner.
"""

import argparse
from functools import partial
from pathlib import Path

from kitchen import Kitchen

import playalike
from playalike.workflows.roster import build_directory_name

EPISODE_TICKS = 1200
COOKS = [f"cook {pair}{seat}" for pair in (1, 2, 3, 4) for seat in "AB"]


def audit_cook(roster_directory, cook, pair_count):
    seat = "AB".index(cook[-1])
    partner_directory = roster_directory / build_directory_name(cook[:-1] + "BA"[seat])
    game = playalike.Game(partial(Kitchen, seat, partner_directory), max_steps=EPISODE_TICKS)
    return playalike.audit(roster_directory / build_directory_name(cook), game, pair_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs")
    parser.add_argument("style")
    parser.add_argument("--out", type=Path, default="out/cooks")
    parser.add_argument("--pairs", type=int, default=200)
    options = parser.parse_args()
    members = playalike.improve_roster(options.logs, options.style, options.out, players=COOKS)
    for member in members:
        certificate, result = (
            member.certificate,
            audit_cook(options.out, member.player, options.pairs),
        )
        print(
            f"{member.player}: {certificate.verdict}, gain {certificate.gain}. The player earned "
            f"{certificate.clone.logged_return:.0f}. In play the clone earns "
            f"{result.clone_value}, and the gain is {result.gain}. {result.contradiction or ''}",
            flush=True,
        )
