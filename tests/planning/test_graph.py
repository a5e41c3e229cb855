import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy import interpolate

from playalike import TensorGraph


def enumerate_paths(graph):
    layer_count, point_count, _ = graph.points.shape
    return np.array(list(itertools.product(range(point_count), repeat=layer_count)))


def compute_inside_fraction(graph, low, high):
    """Return the fraction of paths in the box, by enumerating all layers, even inactive ones."""
    layer_indices = np.arange(len(graph.points))
    curves = (graph.weights @ graph.points[layer_indices, path] for path in enumerate_paths(graph))
    return np.mean([((low <= curve) & (curve <= high)).all() for curve in curves])


def test_strided_spacing_leaves_third_layer_unused():
    graph = TensorGraph.on_grid([-1, -1], [1, 1], horizon=3, spacing="strided")
    assert graph.weights.tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 1, 0]]
    controls = graph.controls(enumerate_paths(graph))
    assert (len(controls), len(np.unique(controls, axis=0))) == (4096, 256)


@pytest.mark.parametrize("interpolation", ["linear", "bspline"])
@pytest.mark.parametrize(("horizon", "layers"), [(3, 3), (2, 2), (30, 3), (7, 7), (20, 6)])
def test_even_spacing_uses_every_layer_and_both_ends(interpolation, horizon, layers):
    weights = TensorGraph.on_grid(0, 1, horizon, layers, interpolation=interpolation).weights
    assert weights.min() >= 0
    assert weights.any(axis=0).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    np.testing.assert_allclose([weights[0, 0], weights[-1, -1]], 1)


def test_interpolations_match_reference_formulas():
    points, positions = np.random.default_rng(0).normal(size=(4, 1, 1)), np.linspace(0, 3, 10)
    y, t = points.ravel(), positions / 3
    expected = {
        "linear": np.interp(positions, range(4), y),
        "bspline": sum(c * y[i] * t**i * (1 - t) ** (3 - i) for i, c in enumerate((1, 3, 3, 1))),
        "akima": interpolate.Akima1DInterpolator(range(4), y, method="makima")(positions),
    }
    for interpolation, curve in expected.items():
        np.testing.assert_allclose(TensorGraph(points, 10, interpolation).sample(1).ravel(), curve)


def test_on_grid_makes_each_layer_a_latin_hypercube():
    points = TensorGraph.on_grid([0, -4], [3, 2], 5, points=4, seed=3).points
    assert (np.sort(points, axis=1) == [[0, -4], [1, -2], [2, 0], [3, 2]]).all()
    assert len(np.unique(points, axis=0)) > 1


def test_coverage_bound_holds_on_random_graphs():
    rng, vacuous_bound_count = np.random.default_rng(0), 0
    for _ in range(600):
        layer_count, horizon = int(rng.integers(2, 5)), int(rng.integers(1, 8))
        interpolation, spacing = rng.choice(["linear", "bspline"]), rng.choice(["even", "strided"])
        points = rng.uniform(-1, 1, (layer_count, rng.integers(2, 4), rng.integers(1, 3)))
        graph, low, high = (
            TensorGraph(points, horizon, interpolation, spacing),
            *rng.uniform(0.2, 1, 2),
        )
        coverage = graph.coverage(-low, high)
        assert coverage.probability == pytest.approx(compute_inside_fraction(graph, -low, high))
        assert coverage.bound <= coverage.probability + 1e-12
        assert coverage.status != "exact" or coverage.bound == pytest.approx(coverage.probability)
        vacuous_bound_count += coverage.bound == 0 < coverage.probability
    assert vacuous_bound_count >= 5


@pytest.mark.parametrize("spacing", ["even", "strided"])
def test_coverage_bound_is_exact_for_three_layers_and_three_steps(spacing):
    for seed in range(20):
        graph = TensorGraph.on_grid([-1, -1], [1, 1], 3, spacing=spacing, seed=seed)
        coverage = graph.coverage([-0.7, -1], [0.5, 0.6], paths=24)
        assert coverage.status == "exact"
        assert 0 < coverage.bound == pytest.approx(coverage.probability)


def test_coverage_of_many_paths_matches_independent_trials():
    is_inside = np.arange(16) < np.array([[6], [5], [0]])
    graph = TensorGraph(np.where(is_inside, 0, 9)[..., None], 3, spacing="strided")
    expected = 1 - (1 - Fraction(6, 16) * Fraction(5, 16)) ** 24
    assert graph.coverage(-1, 1, paths=24).bound == pytest.approx(float(expected))
    assert graph.coverage(-1, 1, paths=0).bound == graph.coverage(-9, 9, paths=0).bound == 0
    hit_rate = (np.abs(graph.sample(20_000)) <= 1).all(axis=(1, 2)).mean()
    assert hit_rate == pytest.approx(30 / 256, abs=0.01)


def test_coverage_fractions_require_all_coordinates_inside():
    graph = TensorGraph([[[0, 1], [1, 0]]] * 3, 3)
    coverage = graph.coverage([-0.5, -0.5], [0.5, 0.5])
    assert (graph.points <= 0.5).mean(axis=1).prod(axis=1).tolist() == [0.25] * 3
    assert (coverage.fractions.tolist(), coverage.bound, coverage.probability) == ([0] * 3, 0, 0)


def test_coverage_tolerates_rounding_error_on_box_boundary():
    coverage = TensorGraph.on_grid(0.1, 0.7, 23, 4, 5, "bspline").coverage(0.1, 0.7)
    assert (coverage.bound, coverage.probability) == (1, 1)


def test_coverage_has_no_bound_for_akima_overshoot():
    coverage = TensorGraph.on_grid(-1, 1, 30, 4, 4, "akima").coverage(-1, 1)
    assert (coverage.status, coverage.bound) == ("does not apply", None)
    assert coverage.probability < coverage.fractions.prod() == 1


def test_coverage_skips_enumeration_of_too_many_paths():
    coverage = TensorGraph.on_grid(-1, 1, 40, layers=20).coverage(-1, 0)
    assert coverage.probability is None
    assert coverage.bound == pytest.approx(0.5**20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TensorGraph(np.zeros((3, 4)), 3), r"points has shape \(3, 4\)"),
        (lambda: TensorGraph.on_grid(0, 1, 3, interpolation="cubic"), '"linear" or "bspline"'),
        (lambda: TensorGraph.on_grid(0, 1, 3, layers=1), "layers is 1"),
        (lambda: TensorGraph.on_grid(0, 1, 3).controls([[0, 0, -1]]), "from 0 to 15"),
        (
            lambda: TensorGraph.on_grid(0, 1, 3).coverage([0, 0], [1, 1]),
            "2 coordinates; expected 1",
        ),
    ],
)
def test_tensor_graph_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
