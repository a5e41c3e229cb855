"""Cross-validate `identify` on real logs, with query segments from held-out groups.

The catalog contains the players who have at least `--groups` groups. Each fold of groups is held
out in turn, and split into queries. Queries from the remaining players test the open-set answer,
"nobody".
"""

import argparse
import time

import numpy as np
import polars as pl

import playalike
from playalike.data.style import read_style


def score_queries(catalog, held_out, style, query_length):
    """Yield the metrics of each complete segment of `query_length` steps in `held_out`."""
    player, group = style.columns.player, style.columns.group
    segment = pl.int_range(pl.len()).over(player, group) // query_length
    queries = held_out.with_columns(truth=player, part=segment)
    queries = queries.filter(pl.len().over(player, group, "part") == query_length)
    queries = queries.with_columns(pl.concat_str(player, group, "part").alias(player))
    if queries.is_empty():
        return
    identification = playalike.identify(catalog, style, queries.drop("truth"))
    for name, true_player in queries.select(player, "truth").unique().rows():
        ranking = identification.suspects[name].ranking
        yield {
            "known": true_player in ranking,
            "accuracy": next(iter(ranking)) == (true_player if true_player in ranking else None),
            "confidence": max(ranking.values()),
            "log loss": -np.log(ranking.get(true_player, ranking[None])),
            "nobody": ranking[None],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs")
    parser.add_argument("style")
    parser.add_argument("--steps", type=int, default=150, help="steps per query")
    parser.add_argument(
        "--groups", type=int, default=4, help="minimum group count of a catalog player"
    )
    parser.add_argument("--folds", type=int, default=20)
    options = parser.parse_args()
    style, table = read_style(options.style), pl.read_csv(options.logs, infer_schema=False)
    player, group = pl.col(style.columns.player), pl.col(style.columns.group)
    catalog_logs = table.filter(group.n_unique().over(player) >= options.groups)
    groups = np.random.default_rng(0).permutation(table[style.columns.group].unique().sort())
    rows, start_time = [], time.perf_counter()
    for fold in range(options.folds):
        is_held_out = group.is_in(groups[fold :: options.folds].tolist())
        rows += score_queries(
            catalog_logs.filter(~is_held_out), table.filter(is_held_out), style, options.steps
        )
    results = pl.DataFrame(rows)
    print(results.group_by("known").agg(pl.len().alias("queries"), pl.all().mean()).sort("known"))
    known_scores, unknown_scores = (
        results.filter(known=is_known)["nobody"].to_numpy() for is_known in (True, False)
    )
    print(
        f"A stranger looks more like nobody in "
        f"{np.mean(unknown_scores[:, None] > known_scores):.0%} of pairs."
    )
    print(f"{(time.perf_counter() - start_time) / options.folds:.1f} s a catalog")
