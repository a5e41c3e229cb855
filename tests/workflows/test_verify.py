import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from paths import STORED
from simulated import STYLE, Rally
from typer.testing import CliRunner

import playalike
from playalike import InputError
from playalike.cli.main import app
from playalike.core.progress import ignore_progress
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style
from playalike.evaluation.certification import certify_candidate
from playalike.tabular.candidate import TabularCandidate
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.workflows.improve import build_outcome


def edit_policy(agent_directory):
    """Mix the agent equally with its source, so that each state's policy stays a distribution."""
    table = pl.read_csv(agent_directory / "policy.csv")
    table.with_columns(agent=pl.mean_horizontal("source", "agent")).write_csv(
        agent_directory / "policy.csv"
    )


def certify_policies(cross_fit, policies, budget):
    candidate = TabularCandidate.from_policies(cross_fit, policies).shrink_to_budget(budget)
    return build_outcome(cross_fit, certify_candidate(cross_fit, candidate, budget))


def collect_failures(agent_directory, logs=None):
    verification = playalike.verify(agent_directory, logs)
    return " ".join(verification.failures)


def test_verify_accepts_unmodified_directory(rally, agent_directory):
    assert collect_failures(agent_directory, rally[1]) == ""


def test_verify_accepts_format_1():
    """Every later release must read this directory unmodified."""
    assert collect_failures(STORED / "folder-1") == ""


@pytest.mark.parametrize("version", [1, 2, 3])
def test_verify_accepts_legacy_agent_with_warning_and_rejects_refit(version, rally, saved_outcome):
    directory = STORED / f"folder-{version}"
    result = CliRunner().invoke(app, ["verify", str(directory)])
    assert (result.exit_code, result.stdout.split(":")[0]) == (0, "Verified")
    assert "known faults" in result.stdout
    assert "run `playalike improve` again" in playalike.verify(directory).warnings[0]
    assert playalike.verify(saved_outcome[1]).warnings == ()
    with pytest.raises(InputError, match=r"cannot be refitted.*run `playalike improve` again"):
        playalike.verify(directory, rally[1])


def test_verify_rejects_modified_policy(agent_directory):
    edit_policy(agent_directory)
    assert "policy.csv differs" in collect_failures(agent_directory)


def test_verify_rejects_modified_policy_with_matching_evidence(agent_directory):
    edit_policy(agent_directory)
    arrays = dict(np.load(agent_directory / "evidence/whole.npz"))
    arrays["policy"] = (arrays["policy"] + arrays["source"]) / 2
    np.savez(agent_directory / "evidence/whole.npz", **arrays)
    failure_text = collect_failures(agent_directory)
    assert "policy.csv differs" not in failure_text
    assert "agent_drift is stated as" in failure_text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields["gain"].update(low=fields["gain"]["estimate"]), "gain is stated"),
        (lambda fields: fields["drift"].update(estimate=0.001), "drift is stated"),
        (lambda fields: fields.update(budget=0.001), "do not bear it out"),
        (lambda fields: fields.update(source_value=9), "source_value"),
        (lambda fields: fields["style"]["style"].update(horizon=500), "horizon"),
        (lambda fields: fields.pop("gain"), "gain"),
        (
            lambda fields: fields["drift"].update(estimate=0.9 * fields["drift"]["estimate"]),
            "drift is stated",
        ),
        (lambda fields: fields.update(unit="reward per step"), 'unit is "reward per step"'),
        (lambda fields: fields["assumptions"].pop(), "assumptions is"),
        (lambda fields: fields["clone"].update(log_loss=0.1), "clone.log_loss is 0.1"),
        (lambda fields: fields.update(budget=0.2), "budget is 0.2, and was 0.05"),
        (lambda fields: fields.update(player="1"), 'player is "1"'),
        (lambda fields: fields["sample"].update(steps=10**6), "sample.steps"),
        (
            lambda fields: fields["style"]["style"].update(intent=["kind", "aim"]),
            "style.style.intent",
        ),
        (
            lambda fields: fields["evaluation"]["tests"][0].update(detail=""),
            "evaluation.tests[0].detail",
        ),
    ],
)
def test_verify_rejects_modified_certificate(agent_directory, edit, message):
    certificate = json.loads((agent_directory / "certificate.json").read_text())
    edit(certificate)
    (agent_directory / "certificate.json").write_text(json.dumps(certificate))
    assert message in collect_failures(agent_directory)


def test_verify_rejects_modified_fallback_weights(agent_directory):
    header = json.loads((agent_directory / "agent.json").read_text())
    header["visits"][2] += 100
    (agent_directory / "agent.json").write_text(json.dumps(header))
    assert "In agent.json, visits[2] is" in collect_failures(agent_directory)


def test_modified_copy_in_evidence_is_unchecked_without_logs_and_fails_with_logs(
    rally, saved_outcome, tmp_path
):
    outcome = saved_outcome[0]
    modified_certificate = outcome.certificate.model_copy(update={"unit": "goals per episode"})
    replace(outcome, certificate=modified_certificate).save(tmp_path)
    assert "unit" in playalike.verify(tmp_path).unchecked
    assert "Unchecked: player, unit" in CliRunner().invoke(app, ["verify", str(tmp_path)]).stdout
    verification = playalike.verify(tmp_path, rally[1])
    assert "unit" not in verification.unchecked
    assert 'unit is "goals per episode"' in verification.failures[0]


def test_verify_rejects_modified_drift_of_legacy_agent(tmp_path):
    directory = shutil.copytree(STORED / "folder-1", tmp_path / "agent")
    certificate = json.loads((directory / "certificate.json").read_text())
    certificate["drift"]["estimate"] *= 0.9
    (directory / "certificate.json").write_text(json.dumps(certificate))
    assert "drift is stated" in collect_failures(directory)


def test_verify_rejects_corrupt_evidence(agent_directory):
    path = agent_directory / "evidence/fold-2.npz"
    path.write_bytes(path.read_bytes()[:500])
    assert "cannot be read" in collect_failures(agent_directory)


def test_verify_rejects_different_logs(rally, agent_directory):
    assert "differs from the logs" in collect_failures(
        agent_directory, rally[1].filter(pl.col("group") != 0)
    )


def test_verify_with_logs_rejects_missing_fold(rally, agent_directory):
    arrays = dict(np.load(agent_directory / "evidence/whole.npz"))
    np.savez(agent_directory / "evidence/whole.npz", **arrays | {"folds": 4})
    assert "differs from the logs" in collect_failures(agent_directory, rally[1])


@pytest.mark.slow
def test_verify_accepts_reseeded_search_on_same_logs(rally, saved_outcome, tmp_path):
    """A different seed simulates the different rounding of another processor."""
    cross_fit = saved_outcome[0].cross_fit
    reseeded_cross_fit = replace(cross_fit, seed=1)
    folds = reseeded_cross_fit.propose_candidate(0.05, ignore_progress).evidence.folds
    reseeded_outcome = certify_policies(cross_fit, [fold.policy for fold in folds], 0.05)
    reseeded_outcome.save(tmp_path)
    assert reseeded_outcome.gain != saved_outcome[0].gain
    assert collect_failures(tmp_path, rally[1]) == ""


def test_verify_with_logs_rejects_policies_fitted_to_held_out_groups(tmp_path):
    rng = np.random.default_rng(0)
    logs = Rally.draw_game(rng).simulate_logs(2_000, rng)
    cross_fit = TabularCrossFit.from_dataset(read_dataset(logs, read_style(STYLE)), 0, 0)
    leaked_policies = []
    for fold, problem in enumerate(cross_fit.problems):
        held_out_counts = cross_fit.counts[cross_fit.folds.fold[cross_fit.counts.unit] == fold]
        pair_index, td_error = (
            cross_fit.model.index,
            cross_fit.fold_models[fold].td_model.compute_td_errors(
                cross_fit.model.index, held_out_counts
            ),
        )
        held_out_error_sums = pair_index.scatter_to_table(
            held_out_counts.sum_by_state_action(td_error, pair_index.pair_count)
        )
        leaked_policies.append(
            problem.build_policy_from_weights(problem.source * np.exp(2 * held_out_error_sums))
        )
    certify_policies(cross_fit, leaked_policies, 0.5).save(tmp_path)
    assert collect_failures(tmp_path) == ""
    assert "a fresh search reaches only" in collect_failures(tmp_path, logs)


def test_verify_raises_on_directory_without_agent(tmp_path):
    with pytest.raises(InputError, match=r"has no certificate\.json"):
        playalike.verify(tmp_path)
