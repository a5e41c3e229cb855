"""A suboptimal policy for Gymnasium's Taxi, and the mapping from observations to state columns."""

import random

STANDS = ((0, 0), (0, 4), (4, 0), (4, 3))
SOUTH, NORTH, EAST, WEST, PICK_UP, DROP_OFF = range(6)
ABOARD = 4
rng = random.Random(0)


def observe(observation):
    position, remainder = divmod(int(observation), 20)
    passenger, destination = divmod(remainder, 4)
    return {
        "row": position // 5,
        "column": position % 5,
        "target": destination if passenger == ABOARD else passenger,
        "aboard": passenger == ABOARD,
    }


def flawed(observation):
    """Change columns only in the middle row, and move randomly with probability 0.25."""
    row, column, target, is_aboard = observe(observation).values()
    target_row, target_column = STANDS[target]
    if rng.random() < 0.25:
        return rng.choice((SOUTH, NORTH, EAST, WEST))
    if column != target_column:
        return (
            (EAST if column < target_column else WEST)
            if row == 2
            else (SOUTH if row < 2 else NORTH)
        )
    if row != target_row:
        return SOUTH if row < target_row else NORTH
    return DROP_OFF if is_aboard else PICK_UP
