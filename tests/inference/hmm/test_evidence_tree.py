import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import special

from playalike import Catalog, EvidenceTree, InputError, log_likelihood, smoothed


@pytest.mark.parametrize("seed", range(24))
def test_random_edits_match_full_replay(seed):
    rng, uses_log_emissions = np.random.default_rng(seed), seed % 2
    state_count, catalog_options = (
        [2, 3, 6][seed % 3],
        [(1, 0), (3, 0.3), (600, 0), (600, 0.2)][seed // 6],
    )
    start, transition, emission = oracles.draw_catalog(rng, 2, state_count, 3, *catalog_options)
    symbol_log_emissions = oracles.compute_log_emissions(emission, [0, 1, 2]) * (
        7 if uses_log_emissions else 1
    )
    symbols, block_size = rng.integers(3, size=rng.integers(30)), int(rng.integers(1, 5))
    event_arguments = (
        {"log_emissions": symbol_log_emissions[symbols]}
        if uses_log_emissions
        else {"symbols": symbols}
    )
    tree = EvidenceTree(
        start,
        transition,
        None if uses_log_emissions else emission,
        **event_arguments,
        block=block_size,
    )
    log_emissions = list(symbol_log_emissions[symbols])
    for _ in range(60):
        symbol, uniform_draw = rng.integers(3), rng.random() if log_emissions else 0
        event, source = (
            symbol_log_emissions[symbol] if uses_log_emissions else symbol,
            rng.integers(len(log_emissions) or 1),
        )
        if uniform_draw < 0.4:
            assert tree.append(event) == len(log_emissions)
            log_emissions.append(symbol_log_emissions[symbol])
        elif uniform_draw < 0.7:
            tree.revise(source, event)
            log_emissions[source] = symbol_log_emissions[symbol]
        else:
            tree.retract(source)
            log_emissions[source] = np.zeros((2, state_count))
        if rng.random() < 0.5:
            assert_allclose(
                tree.log_likelihood(),
                oracles.compute_log_likelihood(start, transition, log_emissions),
                1e-12,
                1e-12,
            )
            first, stop = sorted(rng.integers(len(log_emissions) + 1, size=2))
            other_start, boundary = (
                rng.dirichlet(np.ones(state_count), 2),
                rng.integers(3, size=(2, state_count)),
            )
            assert_allclose(
                tree.log_likelihood(first, stop, start=other_start, boundary=boundary),
                oracles.compute_log_likelihood(
                    other_start, transition, log_emissions[first:stop], boundary
                ),
                1e-12,
                1e-12,
            )


def test_state_with_tiny_probability_does_not_underflow():
    start, identity_transition = [[0.5, 0.5]], np.eye(2)[None]
    emission = np.array([[[1, 0], [np.exp(-1), 1 - np.exp(-1)]]])
    symbols = np.zeros(5000, int)
    tree = EvidenceTree(start, identity_transition, emission, symbols)
    assert_allclose(tree.log_likelihood(), np.log(0.5))
    tree.revise(2000, 1)
    symbols[2000] = 1
    expected = np.log(0.5) - 4999 + np.log(1 - np.exp(-1))
    assert_allclose(tree.log_likelihood(), expected, 1e-13)
    assert_allclose(log_likelihood(start, identity_transition, emission, symbols), expected, 1e-13)
    assert (smoothed(start, identity_transition, emission, symbols).states[:, 0] == [0, 1]).all()
    tree.retract(2000)
    assert_allclose(tree.log_likelihood(), np.log(0.5))


def test_million_events_match_closed_form_and_keep_exact_zeros():
    rng = np.random.default_rng(0)
    start, _, emission = oracles.draw_catalog(rng, 2, 3, 4)
    emission[1, :, 3] = 0
    emission /= emission.sum(axis=2, keepdims=True)
    symbols = rng.integers(3, size=1_000_000)
    tree = EvidenceTree(start, np.tile(np.eye(3), (2, 1, 1)), emission, symbols)
    # States never change, so the likelihood has a closed form.
    log_joint = np.log(start) + np.log(emission[..., :3]) @ np.bincount(symbols)
    tree.revise(654_321, 3)
    assert tree.log_likelihood()[1] == -np.inf
    assert tree.posterior().tolist() == [1, 0]
    tree.revise(654_321, symbols[654_321])
    assert_allclose(tree.log_likelihood(), special.logsumexp(log_joint, axis=1), 1e-13)


@pytest.fixture
def catalog():
    return Catalog(*oracles.draw_catalog(np.random.default_rng(0), sharpness=3))


def test_revise_is_idempotent_and_append_rejects_duplicate_source(catalog):
    symbols = np.array([0, 1, 2])
    tree = EvidenceTree(*catalog, symbols, sources=["serve", "return", "smash"], block=1)
    for _ in range(2):
        tree.revise("return", 3)
    assert symbols.tolist() == [0, 1, 2]
    for source in ("return", tree.append(0, "serve 2")):
        with pytest.raises(InputError, match="already has an event"):
            tree.append(3, source)
    assert (len(tree), tree.position("serve 2")) == (4, 3)
    assert_allclose(tree.log_likelihood(), log_likelihood(*catalog, [0, 3, 2, 0]))


def test_retract_marginalizes_over_symbols(catalog):
    tree = EvidenceTree(*catalog, [0, 1, 2], sources=[30, 10, 20])
    tree.retract(10)
    total = sum(np.exp(log_likelihood(*catalog, [0, symbol, 2])) for symbol in range(4))
    assert_allclose(np.exp(tree.log_likelihood()), total)
    assert_allclose(tree.posterior([0.9, 0.1]), total * [0.9, 0.1] / (total @ [0.9, 0.1]))


def test_use_rebuilds_tree_only_for_changed_catalog(catalog):
    symbols = np.arange(500) % 4
    tree = EvidenceTree(*catalog, symbols)
    tree.retract(7)
    assert not tree.use(*catalog)
    other_catalog = oracles.draw_catalog(
        np.random.default_rng(1), hypotheses=3, states=2, symbols=5
    )
    assert tree.use(*other_catalog)
    log_emissions = oracles.compute_log_emissions(other_catalog[2], symbols)
    log_emissions[7] = 0
    assert_allclose(
        tree.log_likelihood(), oracles.compute_log_likelihood(*other_catalog[:2], log_emissions)
    )
    with pytest.raises(InputError, match="contains the symbol 3"):
        tree.use(*oracles.draw_catalog(np.random.default_rng(1), symbols=3))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tree: tree.revise(-1, 0), "No event has the source -1"),
        (lambda tree: tree.retract("1"), "No event has the source '1'"),
        (lambda tree: tree.retract(2**70), "No event has the source"),
        (lambda tree: tree.revise(0, 4), "from 0 to 3"),
        (lambda tree: tree.append(-1), "from 0 to 3"),
        (lambda tree: tree.append(0, 1.5), "an integer or a string"),
        (lambda tree: tree.log_likelihood(0, 3), "stop is 3"),
        (lambda tree: tree.log_likelihood(1, 0), "first is 1"),
        (lambda tree: tree.log_likelihood(boundary=-np.ones((2, 3))), "boundary is -1"),
        (lambda tree: tree.posterior([1, 1]), "prior sums to 2"),
        (
            lambda tree: EvidenceTree(*tree.catalog, [0, 1], sources=[5, 5]),
            "5 already has an event",
        ),
        (lambda tree: EvidenceTree(*tree.catalog, [0, 1], sources=[5, "a"]), "or all strings"),
    ],
)
def test_rejected_edit_leaves_tree_unchanged(catalog, edit, message):
    tree = EvidenceTree(*catalog, [0, 1])
    with pytest.raises(InputError, match=message):
        edit(tree)
    assert_allclose(tree.log_likelihood(), log_likelihood(*catalog, [0, 1]))
