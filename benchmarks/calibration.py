"""Certificate error rates in the five rally families, by family and by step count.

`truth.py` covers all the families of games.
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import polars as pl
from truth import BUDGET, ERROR_LIMITS, RALLIES, STEP_COUNTS, run_rally

from playalike.core.parallel import disable_thread_pool

CASES = list(itertools.product(RALLIES, STEP_COUNTS))


def run_case(seed, echo=0.0):
    kind, step_count = CASES[seed % len(CASES)]
    with disable_thread_pool():
        return {"kind": kind, "steps": step_count} | run_rally(
            seed, step_count, echo, **RALLIES[kind]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--echo", type=float, default=0.0, help="standard deviation of the previous stroke's effect"
    )
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = pl.DataFrame(list(pool.map(run_case, seeds, itertools.repeat(options.echo))))
    rates = pl.col("improved", "remembers", *ERROR_LIMITS).mean().round(3)
    budget_used = (pl.col("true drift").mean() / BUDGET).round(2).alias("budget used")
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=160, tbl_hide_column_data_types=True):
        for key in ("kind", "steps"):
            print(
                results.group_by(key, maintain_order=True).agg(
                    pl.len().alias("runs"), rates, budget_used
                )
            )
    for error, limit in ERROR_LIMITS.items():
        print(f"{error} (at most {limit:.0%}): {results[error].mean():.1%}")
