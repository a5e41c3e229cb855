"""Time `log_likelihood`, `baum_welch` and `EvidenceTree` against hmmlearn and dynamax.

The hidden Markov models are random, with 16 symbols, in float64. Each time is the minimum of
several runs, from the input arrays to the result, and excludes compilation. In the output, H, K and
n are the numbers of hypotheses, hidden states and events.
"""

import argparse
import itertools
import time
import tracemalloc

import jax
import numpy as np
from dynamax.hidden_markov_model import hmm_filter, hmm_smoother
from hmmlearn.hmm import CategoricalHMM

import playalike

jax.config.update("jax_enable_x64", True)
SYMBOL_COUNT, ITERATION_COUNT, SEQUENCE_COUNT = 16, 5, 200
# dynamax stores a vector per event, so hypotheses are batched to at most this many entries.
MAX_BATCH_ENTRIES = 60_000_000


def draw_catalog(hypothesis_count, state_count, rng):
    shape = (hypothesis_count, state_count)
    dimensions = [(state_count, hypothesis_count), (state_count, shape), (SYMBOL_COUNT, shape)]
    return playalike.Catalog(*(rng.dirichlet(np.ones(width), size) for width, size in dimensions))


def time_job(job, budget_seconds=2.0):
    """Repeat `job` for `budget_seconds`, at most 50 times. Return the minimum time and result."""
    times = []
    while sum(times) < budget_seconds and len(times) < 50:
        start_time = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def build_hmmlearn_model(start, transition, emission, **options):
    model = CategoricalHMM(len(start), n_features=SYMBOL_COUNT, implementation="scaling", **options)
    model.startprob_, model.transmat_, model.emissionprob_ = start, transition, emission
    return model


def score_with_hmmlearn(catalog, symbols):
    return [
        build_hmmlearn_model(*model).score(symbols[:, None]) for model in zip(*catalog, strict=True)
    ]


def compile_dynamax_scoring(catalog, symbols):
    """Return a compiled callable that computes the (H,) log-likelihoods with dynamax."""

    def score_model(model, symbols):
        return hmm_filter(*model[:2], jax.numpy.log(model[2]).T[symbols]).marginal_loglik

    batch_size = max(1, MAX_BATCH_ENTRIES // (len(symbols) * catalog.start.shape[1]))
    batch_size = (
        None if min(batch_size, len(catalog.start)) == 1 else min(batch_size, len(catalog.start))
    )
    job = jax.jit(
        lambda t, s: jax.lax.map(lambda model: score_model(model, s), t, batch_size=batch_size)
    )
    executable = job.lower(catalog, symbols).compile()
    return lambda: np.asarray(executable(catalog, symbols))


def compile_dynamax_fit(catalog, sequences):
    """Return a compiled callable that runs Baum-Welch with dynamax.

    dynamax requires sequences of equal length, so the same symbols are split evenly.
    """

    def compute_expected_counts(start, transition, emission, symbols):
        posterior = hmm_smoother(start, transition, jax.numpy.log(emission).T[symbols])
        emission_counts = (
            jax.numpy.zeros(emission.shape[::-1]).at[symbols].add(posterior.smoothed_probs)
        )
        return posterior.smoothed_probs[0], posterior.trans_probs, emission_counts.T

    def run_em_iteration(_, model):
        sums = [
            counts.sum(axis=0)
            for counts in jax.vmap(lambda s: compute_expected_counts(*model, s))(equal_sequences)
        ]
        return [total / total.sum(axis=-1, keepdims=True) for total in sums]

    equal_sequences, initial_model = (
        np.concatenate(sequences).reshape(SEQUENCE_COUNT, -1),
        [table[0] for table in catalog],
    )
    job = (
        jax.jit(lambda t: jax.lax.fori_loop(0, ITERATION_COUNT, run_em_iteration, t))
        .lower(initial_model)
        .compile()
    )
    return lambda: jax.block_until_ready(job(initial_model))


def print_comparison(name, playalike_seconds, peer_seconds, difference):
    peer_text = "  ".join(f"{peer} {seconds:8.4f} s" for peer, seconds in peer_seconds.items())
    ratio = min(peer_seconds.values()) / playalike_seconds
    print(
        f"{name}: ours {playalike_seconds:.4f} s  {peer_text}  "
        f"ratio {ratio:.1f}  off {difference:.0e}",
        flush=True,
    )


def benchmark_likelihood(hypothesis_count, state_count, step_count, rng):
    catalog, symbols = (
        draw_catalog(hypothesis_count, state_count, rng),
        rng.integers(SYMBOL_COUNT, size=step_count),
    )
    playalike.log_likelihood(*catalog, symbols[:10])
    playalike_seconds, values = time_job(lambda: playalike.log_likelihood(*catalog, symbols))
    hmmlearn_seconds, reference = time_job(lambda: score_with_hmmlearn(catalog, symbols))
    peer_seconds = {
        "hmmlearn": hmmlearn_seconds,
        "dynamax": time_job(compile_dynamax_scoring(catalog, symbols))[0],
    }
    name = f"likelihood, H {hypothesis_count:2}, K {state_count:2}, n {step_count:9,}"
    print_comparison(name, playalike_seconds, peer_seconds, np.abs(values / reference - 1).max())


def benchmark_baum_welch(state_count, step_count, rng):
    catalog, symbols = (
        draw_catalog(1, state_count, rng),
        rng.integers(SYMBOL_COUNT, size=step_count),
    )
    sequences = np.split(
        symbols, np.sort(rng.choice(step_count - 1, SEQUENCE_COUNT - 1, replace=False)) + 1
    )

    def fit_with_playalike():
        options = {"pseudocount": 0, "max_iterations": ITERATION_COUNT, "tolerance": 0}
        return playalike.baum_welch(sequences, catalog, **options).catalog.transition[0]

    def fit_with_hmmlearn():
        options = {"init_params": "", "n_iter": ITERATION_COUNT, "tol": -np.inf}
        model = build_hmmlearn_model(*(table[0] for table in catalog), **options)
        return model.fit(symbols[:, None], list(map(len, sequences))).transmat_

    fit_with_playalike()
    (playalike_seconds, fitted_transition), (hmmlearn_seconds, reference) = (
        time_job(fit_with_playalike),
        time_job(fit_with_hmmlearn),
    )
    peer_seconds = {
        "hmmlearn": hmmlearn_seconds,
        "dynamax": time_job(compile_dynamax_fit(catalog, sequences))[0],
    }
    print_comparison(
        f"Baum-Welch, K {state_count:2}, n {step_count:9,}",
        playalike_seconds,
        peer_seconds,
        np.abs(fitted_transition - reference).max(),
    )


def benchmark_revision(rng, step_count=1_000_000):
    catalog, symbols = draw_catalog(8, 16, rng), rng.integers(SYMBOL_COUNT, size=step_count)
    playalike.EvidenceTree(*catalog, symbols[:2000]).log_likelihood()
    tracemalloc.start()
    build_seconds, tree = time_job(
        lambda: playalike.EvidenceTree(*catalog, symbols), budget_seconds=1e-9
    )
    retained_megabytes, peak_megabytes = (size / 1e6 for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    times = []
    for source in rng.integers(step_count, size=200):
        symbols[source], start_time = rng.integers(SYMBOL_COUNT), time.perf_counter()
        tree.revise(source, symbols[source])
        values = tree.log_likelihood()
        times.append(time.perf_counter() - start_time)
    replay_seconds, reference = time_job(lambda: score_with_hmmlearn(catalog, symbols))
    relative_error = np.abs(values / reference - 1).max()
    print_comparison(
        "a revision, median", np.median(times), {"hmmlearn": replay_seconds}, relative_error
    )
    print(
        f"the tree: built in {build_seconds:.1f} s, holds {retained_megabytes:.0f} MB, "
        f"{peak_megabytes:.0f} MB at the peak"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--states", type=int, nargs="*", default=[4, 16, 64])
    parser.add_argument("--hypotheses", type=int, nargs="*", default=[1, 32])
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for case in itertools.product(options.hypotheses, options.states, options.steps):
        benchmark_likelihood(*case, rng)
    for state_count in options.states:
        benchmark_baum_welch(state_count, options.steps[0], rng)
    benchmark_revision(rng)
