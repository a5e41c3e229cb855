"""A fast subset of benchmarks/truth.py: certificates against exact values or new rollouts."""

import polars as pl
import pytest
import truth


def run_cases(families, seeds):
    return pl.DataFrame(truth.run_case(family, seed) for family in families for seed in seeds)


@pytest.mark.parametrize("family", [name for name in truth.SIMULATED if name not in truth.RALLIES])
def test_certificates_hold_under_model_misspecification(family, fast_config):
    results = run_cases([family], [1, 2, 5])
    assert not results["false improved"].any()
    assert truth.list_violations(results) == []
    assert (results["estimator"] != "none").any()


@pytest.mark.parametrize("engine", ["FrozenLake", pytest.param("Taxi", marks=pytest.mark.slow)])
def test_certificate_holds_in_a_third_party_engine(engine, fast_config):
    result = truth.run_case(engine, 0)
    assert result["improved"]
    assert not any(result[error] for error in truth.ERROR_LIMITS)


@pytest.mark.parametrize("seed", [2, 5, 6, 10])
def test_drift_is_within_budget_with_sharp_actions_and_a_hidden_state(seed):
    result = truth.run_case("sharp actions", seed)
    assert (result["remembers"], result["improved"]) == (True, True)
    assert (result["gain missed"], result["over budget"]) == (False, False)
    assert 0.75 < result["true drift"] / result["stated drift"] < 1.25


@pytest.mark.slow
def test_error_rates_are_within_limits_in_rally_families():
    results = run_cases(truth.RALLIES, [0, 1, 2, 4, 5, 6])
    is_optimal = pl.col("family").str.starts_with("optimal")
    assert results["gain missed"].sum() <= 3
    assert results["over budget"].sum() <= 2
    assert results.filter(is_optimal)["improved"].sum() <= 1
    assert results.filter(~is_optimal, pl.col("steps") == 50_000)["improved"].all()
    assert not results["remembers"].any()


def test_violations_allow_for_sampling_error_except_in_engines():
    def list_violations(family, error_count):
        errors = [index < error_count for index in range(60)]
        return truth.list_violations(
            pl.DataFrame({"family": family} | dict.fromkeys(truth.ERROR_LIMITS, errors))
        )

    assert list_violations("copies", 5) == []
    assert len(list_violations("copies", 10)) == 3
    assert list_violations("Blackjack", 1) == ["Blackjack: false improved in 1 of 60 runs"]
