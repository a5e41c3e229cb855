"""State augmentation: each state of a dataset is split into (state, memory state) nodes.

Situations and intents are unchanged.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from playalike.core.arrays import Ints, compute_run_offsets, factorize_columns, find_first_indices
from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError
from playalike.core.labels import Labels
from playalike.data.dataset import Dataset, DiscreteSpace
from playalike.tabular.aliasing.memory_search import learn_memory
from playalike.tabular.aliasing.transition_sample import TransitionSample

_MAX_POOLED_COMPONENTS = 3  # memory components that become state columns, and so pooling groups


def augment_states(dataset: Dataset, player: int | None, seed: int) -> Dataset:
    """Return `dataset` with the memory that `style.memory` specifies.

    With "auto", the memory is learned for `player`, or for all players if that is None.
    """
    depth = dataset.style.style.memory
    if depth != "auto":
        return _augment_with_past_steps(dataset, depth) if depth else dataset
    # A memory could leak a hidden column into later actions.
    if dataset.style.columns.hidden or not (components := learn_memory(dataset, player, seed)):
        return dataset
    sample = TransitionSample.from_dataset(dataset)
    before, after = np.transpose(
        [component.run_automaton(sample) for component in components], (1, 0, 2)
    )
    registers = [component.register for component in components]

    def describe_memory(values: list[int]) -> str:
        clauses = (
            register.describe_value(value)
            for register, value in zip(registers, values, strict=True)
            if value
        )
        return "; ".join(clauses) or "empty"

    active_values = before * np.array(
        [component.is_active[dataset.state] for component in components]
    )
    return _split_states(
        dataset, before, after, active_values, list(map(str, registers)), describe_memory
    )


def _augment_with_past_steps(dataset: Dataset, depth: int) -> Dataset:
    """Use the last `depth` state-action pairs as the memory."""
    space, step_index = dataset.space, compute_run_offsets(dataset.is_episode_start)
    pair_code = dataset.state * len(space.actions) + dataset.action + 1
    lagged = np.array([np.roll(pair_code, lag) * (step_index >= lag) for lag in range(depth + 1)])

    def describe_memory(values: list[int]) -> str:
        pairs = (divmod(value - 1, len(space.actions)) for value in reversed(values) if value)
        labels = (", ".join((*space.states.rows[s], *space.actions.rows[a])) for s, a in pairs)
        return "; then ".join(labels) or "empty"

    description = f"the last {depth} steps" if depth > 1 else "the last step"
    return _split_states(
        dataset, lagged[1:], lagged[:-1], lagged[1:], [description], describe_memory
    )


def _split_states(
    dataset: Dataset,
    before: Ints,
    after: Ints,
    active_values: Ints,
    descriptions: list[str],
    describe_memory: Callable[[list[int]], str],
) -> Dataset:
    """Return `dataset` with nodes as its states, and with the controller that tracks them.

    Args:
        dataset: its N steps have no memory yet.
        before, after: (component_count, N) values of the memory, before and after each step.
        active_values: `before`, with 0 where a component is inactive and only retained for later.
        descriptions: what the memory holds, as text.
        describe_memory: maps the components' values to the text of that memory state.
    """
    space, legal_rows = dataset.space, np.flatnonzero(dataset.is_legal)
    values = np.hstack([np.zeros_like(before[:, :1]), before, after])
    codes = factorize_columns(*values)
    memory, next_memory = np.split(codes[1:], 2)
    incoming_memory = np.roll(next_memory, 1) * ~dataset.is_episode_start

    node = factorize_columns(dataset.state[legal_rows], memory[legal_rows])
    first_rows = legal_rows[find_first_indices(node)]
    base_state = dataset.state[first_rows]
    if len(base_state) > space.max_state_count:
        raise InputError(
            f"style.memory: storing {' and '.join(descriptions)} makes {len(base_state):,} states; "
            f"expected at most {space.max_state_count:,}, the limit for this number of actions. "
            "Lower style.memory."
        )
    # A single-node state accepts any memory state, so one that only such states receive maps to 0.
    is_reset = ((incoming_memory != memory) & (np.bincount(base_state) > 1)[dataset.state])[
        legal_rows
    ]
    arrivals = np.unique([incoming_memory[legal_rows][is_reset], node[is_reset]], axis=1)
    used_codes = np.unique([0, *memory[first_rows], *arrivals[0]])
    memory_index = np.zeros(codes.max() + 1, np.int64)
    memory_index[used_codes] = np.arange(len(used_codes))

    next_memory_table = np.full((len(base_state), len(space.actions)), -1)
    next_memory_table[node, dataset.action[legal_rows]] = memory_index[next_memory[legal_rows]]
    visit_order, is_logged = np.lexsort((-np.bincount(node), base_state)), next_memory_table >= 0
    controller = FiniteStateController(
        descriptions,
        [
            describe_memory(component_values)
            for component_values in values[:, find_first_indices(codes)[used_codes]].T.tolist()
        ],
        memory_index[memory[first_rows]].tolist(),
        next_memory_table[is_logged].tolist(),
        np.transpose([memory_index[arrivals[0]], arrivals[1]]).tolist(),
        visit_order[find_first_indices(base_state[visit_order])].tolist(),
    )
    augmented_space = DiscreteSpace(
        Labels(space.states.columns, tuple(space.states.rows[index] for index in base_state)),
        space.actions,
        space.situation[base_state],
        space.intent[base_state],
        np.vstack(
            [
                space.state_codes[:, base_state],
                *map(factorize_columns, before[:_MAX_POOLED_COMPONENTS, first_rows]),
                base_state,
            ]
        ),
        space.action_codes,
        is_logged,
        space.is_ever_illegal[base_state],
        base_state,
        factorize_columns(base_state, *active_values[:, first_rows]),
        controller,
    )
    state = augmented_space.find_nodes(dataset.state, memory_index[memory]).astype(np.int32)
    is_terminal, has_next_state = dataset.next_state == len(space.states), dataset.next_state >= 0
    next_state = np.select(
        [is_terminal, has_next_state], [len(base_state), np.roll(state, -1)], dataset.next_state
    )
    return replace(
        dataset, space=augmented_space, state=state, next_state=next_state.astype(np.int32)
    )
