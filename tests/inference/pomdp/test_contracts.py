import itertools
import sys

import numpy as np
import pytest

from playalike import InputError, MemoryContract, lossy_bits


def make_graph_contract(vertex_count, edges):
    """Return a contract in which each edge is a future that asks which endpoint is the record."""
    return MemoryContract(
        range(vertex_count), edges, lambda vertex, edge: vertex if vertex in edge else None
    )


def is_code_correct(code, edges):
    return all(
        code.decode(code.encode(vertex), edge) == vertex for edge in edges for vertex in edge
    )


def build_mycielski_graph(chromatic_number):
    """Return the vertex count and the edges of a triangle-free graph with `chromatic_number`."""
    vertex_count, edges = 2, [(0, 1)]
    for _ in range(chromatic_number - 2):
        shadow_edges = [(a, b + vertex_count) for edge in edges for a, b in (edge, edge[::-1])]
        vertex_count, edges = (
            2 * vertex_count + 1,
            edges
            + shadow_edges
            + [(v + vertex_count, 2 * vertex_count) for v in range(vertex_count)],
        )
    return vertex_count, edges


@pytest.mark.parametrize("seed", range(25))
def test_solve_matches_chromatic_number_by_enumeration(seed):
    rng = np.random.default_rng(seed)
    edges = [edge for edge in itertools.combinations(range(7), 2) if rng.random() < 0.5]
    sources, targets = np.transpose(edges)
    colorings = np.indices((5,) * 7).reshape(7, -1)
    chromatic_number = (
        colorings[:, (colorings[sources] != colorings[targets]).all(axis=0)].max(axis=0).min() + 1
    )
    contract = make_graph_contract(7, edges)
    code = contract.solve()
    assert np.argwhere(np.triu(contract.graph)).tolist() == [list(edge) for edge in edges]
    assert (code.states, code.exact) == (chromatic_number, True)
    assert is_code_correct(code, edges)


def test_solve_proves_lower_bound_above_clique_size():
    code = make_graph_contract(*build_mycielski_graph(5)).solve()
    assert (code.states, code.lower_bound, code.bits) == (5, 5, 3)


def test_solve_improves_on_greedy_coloring():
    rng = np.random.default_rng(0)
    edges = [
        (a, b)
        for a, b in itertools.combinations(range(90), 2)
        if (a - b) % 4 and rng.random() < 0.15
    ]
    contract = make_graph_contract(90, edges)
    code = contract.solve()
    assert contract.solve(seconds=0).states > 4 == code.states
    assert is_code_correct(code, edges)


def test_solve_returns_correct_code_and_valid_bounds_on_timeout():
    vertex_count, edges = build_mycielski_graph(8)
    code = make_graph_contract(vertex_count, edges).solve(seconds=0.5)
    assert 2 <= code.lower_bound < 8 <= code.states
    assert not code.exact
    assert is_code_correct(code, edges)


@pytest.mark.parametrize("n", [1, 3, 6])
def test_masked_identity_needs_n_bits(n):
    contract = MemoryContract.masked_identity(n)
    code = contract.solve()
    assert (code.states, code.bits, code.exact) == (2**n, n, True)
    for identity, *masks in itertools.product((-1, 1), repeat=n + 1):
        memory = code.encode(tuple(identity * mask for mask in masks))
        assert {code.decode(memory, future) for future in enumerate(masks)} == {identity}


def test_lossy_bits_is_a_lower_bound_for_every_codebook():
    assert [lossy_bits(8, error) for error in (0, 0.5, 0.9)] == [8, 0, 0]
    assert lossy_bits(100, 0.11) == pytest.approx(50, abs=0.01)
    for bit_count in (0, 1, 2):
        for codewords in itertools.combinations(range(16), 2**bit_count):
            hamming_distances = np.bitwise_count(np.arange(16)[:, None] ^ codewords).min(axis=1)
            assert bit_count >= lossy_bits(4, hamming_distances.mean() / 4) - 1e-12


def test_memory_contract_rejects_too_many_records():
    with pytest.raises(InputError, match="1,099,511,627,776 records and 80 futures"):
        MemoryContract.masked_identity(40)
    with pytest.raises(InputError, match=f"{2**70:,} records"):
        MemoryContract(range(2**70), [0], max)


def test_solve_without_pysat_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pysat.solvers", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[contracts\]"'):
        make_graph_contract(*build_mycielski_graph(3)).solve()
