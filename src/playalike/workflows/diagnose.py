"""The workflow of `playalike diagnose`, which tests whether the declared state is Markov."""

from os import PathLike
from pathlib import Path

import numpy as np

from playalike.core import validation
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.directories import DirectoryKind, check_directory, write_files
from playalike.data.dataset import read_dataset
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.tabular.aliasing.aliased_states import MAX_LISTED_STATES, find_aliased_states
from playalike.tabular.aliasing.channel_tests import run_channel_tests, split_halves
from playalike.tabular.aliasing.count_model_checks import run_checks
from playalike.tabular.aliasing.diagnosis import SIGNIFICANCE_LEVEL, Diagnosis, Finding
from playalike.tabular.aliasing.memory_search import learn_memory
from playalike.tabular.aliasing.omitted_variables import find_omitted_variables
from playalike.tabular.aliasing.transition_sample import TransitionSample

_OUTPUT_KIND = DirectoryKind.describe_report("diagnosis.json", "aliased")
_MAX_STEPS = 1_000_000


@limit_blas_threads()
def diagnose(
    logs: Logs,
    style: StyleLike,
    player: str | None = None,
    seed: int = 0,
    *,
    out: str | PathLike[str] | None = None,
    progress: Progress = ignore_progress,
) -> Diagnosis:
    """Test whether history predicts the next state, the reward or the action, beyond the state.

    Args:
        logs, style: as for `improve_from_logs`.
        player: test only this player's steps. By default, the test is stratified by player.
        seed: of the split into halves, and of all other random sampling.
        out: the output directory for diagnosis.json and report.html.
        progress: called with a stage's name and its completed fraction.
    """
    seed, style = validation.validate_integer("seed", seed, 0), read_style(style)
    if out is not None:
        check_directory(Path(out), _OUTPUT_KIND)
    stage, rng = Stage(progress, "Diagnosing", 4), np.random.default_rng(seed)
    dataset = read_dataset(logs, style)
    player_index = None if player is None else dataset.find_player_index(player)
    sample = (
        TransitionSample.from_dataset(dataset)
        if player_index is None
        else TransitionSample.from_dataset(dataset)[dataset.player == player_index]
    )
    sample = sample[sample.sample_episodes(_MAX_STEPS, rng)]
    stage.report_progress(0, 1)

    is_first_half = split_halves(sample, rng)
    tests = sorted(
        run_channel_tests(sample, is_first_half, rng),
        key=lambda test: (test.p_value > SIGNIFICANCE_LEVEL, -test.effect),
    )
    significant_tests = [test for test in tests if test.p_value <= SIGNIFICANCE_LEVEL]
    stage.report_progress(1, 1)
    aliased_states = find_aliased_states(sample, significant_tests) if significant_tests else []
    main_test = aliased_states[0][1] if aliased_states else None
    is_aliased = np.isin(sample.state, [state for state, _, _ in aliased_states])
    omitted_variables = (
        find_omitted_variables(dataset, sample, significant_tests, is_aliased)
        if significant_tests
        else []
    )
    stage.report_progress(2, 1)
    components = learn_memory(dataset, player_index, seed) if significant_tests else []
    diagnosis = Diagnosis(
        None if player_index is None else dataset.players[player_index],
        len(sample),
        [
            Finding(
                test.channel,
                test.p_value,
                test.effect,
                str(test.feature) if test in significant_tests else None,
                test.scores_by_lag,
            )
            for test in tests
        ],
        [description for _, _, description in aliased_states[:MAX_LISTED_STATES]],
        omitted_variables,
        [str(component.register) for component in components],
        run_checks(
            sample,
            is_first_half,
            main_test,
            [state for state, test, _ in aliased_states if test is main_test],
            rng,
        ),
    )
    stage.report_progress(3, 1)
    if out is not None:
        from playalike.workflows.reports.pages import (
            render_diagnosis,  # Matplotlib is slow to import.
        )

        file_contents = {
            _OUTPUT_KIND.marker: diagnosis.to_json() + "\n",
            "report.html": render_diagnosis(diagnosis),
        }
        write_files(Path(out), _OUTPUT_KIND, file_contents)
    return diagnosis
