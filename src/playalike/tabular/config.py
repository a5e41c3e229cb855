"""Hyperparameters and compute budgets of the tabular family."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TabularConfig:
    """Budgets count the operator entries that are touched, so results do not depend on speed.

    Attributes:
        target_budget_fraction: the optimizer aims at this fraction of the drift budget. The rest
            leaves room for the drift's interval, and for that of an audit.
        ascent_operations: the budget of the natural gradient ascent, in each fold.
        max_ascent_steps, max_ascent_paths: more do not help, since the noise of a posterior draw
            outweighs that of the sampled paths.
        line_search_operations: the budget of one drift estimate in the line search.
        frontier_operations: the budget of one fold's drift estimate, for a point of a frontier.
        fresh_play_unit_count: fresh episodes are spread over this many held-out units.
    """

    target_budget_fraction: float = 0.8
    ascent_operations: float = 3e9
    max_ascent_steps: int = 200
    max_ascent_paths: int = 128
    line_search_operations: float = 1e8
    frontier_operations: float = 1e8
    fresh_play_unit_count: int = 40


DEFAULT_CONFIG = TabularConfig()
