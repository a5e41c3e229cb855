"""The reader of local Minari datasets."""

from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from playalike.core.errors import InputError, wrap_user_errors
from playalike.core.extras import import_extra
from playalike.data.spaces import (
    ACTION_MASK_KEY,
    Observe,
    encode_state,
    encode_step,
    find_action_mask,
    select_from_batch,
)


def read_minari(dataset: str | PathLike[str] | Any, observe: Observe | None = None) -> pl.DataFrame:
    """Read a Minari dataset, or its directory, into the columns that `record` writes."""
    name = (
        f"The Minari dataset {dataset}"
        if isinstance(dataset, str | PathLike)
        else "The Minari dataset"
    )
    if isinstance(dataset, str | PathLike):
        if not (data_directory := find_minari_data(Path(dataset))):
            raise InputError(
                f"{dataset} is no Minari dataset. Give its directory, or a file of logs."
            )
        minari = import_extra("minari", "minari")
        with wrap_user_errors(name):
            dataset = minari.MinariDataset(data_directory)
    with wrap_user_errors(name):
        episodes = [
            _read_episode(dataset, episode, observe)
            for episode in dataset.iterate_episodes()
            if len(episode)
        ]
    return pl.concat(episodes, how="diagonal_relaxed") if episodes else pl.DataFrame()


def find_minari_data(directory: Path) -> Path | None:
    """Return the data directory of a Minari dataset, or None if `directory` holds none."""
    for candidate in (directory, directory / "data"):
        metadata = candidate / "metadata.json"
        if metadata.is_file() and b'"total_episodes"' in metadata.read_bytes():
            return candidate
    return None


def _read_episode(dataset: Any, episode: Any, observe: Observe | None) -> pl.DataFrame:
    observation_space, action_space = dataset.observation_space, dataset.action_space
    infos = (
        {ACTION_MASK_KEY: episode.infos[ACTION_MASK_KEY]}
        if ACTION_MASK_KEY in (episode.infos or {})
        else {}
    )
    try:
        select_from_batch(episode.observations, len(episode), observation_space)
    except IndexError:
        raise InputError(
            f"Episode {episode.id} of the Minari dataset has {len(episode)} steps, but not the "
            f"{len(episode) + 1} observations that it needs, so it is unknown which one each "
            "action followed. Rebuild the dataset with each episode's first observation."
        ) from None
    rows = []
    for step, outcome in enumerate(
        zip(episode.rewards, episode.terminations, episode.truncations, strict=True)
    ):
        observation = select_from_batch(episode.observations, step, observation_space)
        state, mask = (
            encode_state(observation, observe, observation_space),
            find_action_mask(observation, select_from_batch(infos, step)),
        )
        action = select_from_batch(episode.actions, step, action_space)
        rows.append(
            {"episode": int(episode.id), "step": step}
            | encode_step(state, mask, action, action_space, *outcome)
        )
    return pl.DataFrame({name: [row[name] for row in rows] for name in rows[0]}, strict=False)
