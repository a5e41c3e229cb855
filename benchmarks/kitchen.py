"""A Gymnasium wrapper of the Overcooked-AI simulator, for one cook with a fixed partner."""

import sys
from importlib.util import find_spec, module_from_spec

import gymnasium

import playalike

# Skip the package's __init__.py, which only registers it with the legacy gym library.
sys.modules.setdefault("overcooked_ai_py", module_from_spec(find_spec("overcooked_ai_py")))
from overcooked_ai_py.mdp.overcooked_mdp import OvercookedGridworld  # noqa: E402

MOVES = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0), "stay": (0, 0)}
FACINGS = {offset: name for name, offset in MOVES.items()}
POT_POSITION = (2, 0)


def build_cramped_room():
    """Return the MDP of the human trials: a pot starts automatically, and only when full."""
    mdp = OvercookedGridworld.from_layout_name("cramped_room")
    apply_default_effects = mdp.step_environment_effects

    def apply_effects(state):
        if (
            state.has_object(POT_POSITION)
            and (soup := state.get_object(POT_POSITION)).is_idle
            and soup.is_full
        ):
            soup.begin_cooking()
        apply_default_effects(state)

    mdp.step_environment_effects = apply_effects
    mdp.soup_to_be_cooked_at_location = lambda state, position: False
    return mdp


def build_observation(state, seat):
    """Return the state columns that examples/overcooked_logs.py logs for the cook in `seat`."""
    cook = state.players[seat]
    held_objects = [
        player.held_object.name if player.held_object else "nothing" for player in state.players
    ]
    soup = state.objects.get(POT_POSITION)
    onion_count = len(soup.ingredients) if soup else 0
    return {
        "x": cook.position[0],
        "y": cook.position[1],
        "facing": FACINGS[cook.orientation],
        "holding": held_objects[seat],
        "partner": held_objects[1 - seat],
        "pot": "ready"
        if soup and soup.is_ready
        else ("empty", "1 onion", "2 onions", "cooking")[onion_count],
    }


class Kitchen(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict()
    action_space = gymnasium.spaces.Text(8)

    def __init__(self, seat, partner_directory):
        self.mdp, self.seat = build_cramped_room(), seat
        self.partner = playalike.load(partner_directory).clone()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.partner.reset(int(self.np_random.integers(2**62)))
        self.state = self.mdp.get_standard_start_state()
        return build_observation(self.state, self.seat), {}

    def step(self, action):
        joint_action = [self.partner.act(build_observation(self.state, 1 - self.seat))]
        joint_action.insert(self.seat, action)
        moves = [MOVES.get(name, name) for name in joint_action]
        self.state, info = self.mdp.get_state_transition(self.state, moves)
        return (
            build_observation(self.state, self.seat),
            sum(info["sparse_reward_by_agent"]),
            False,
            False,
            {},
        )
