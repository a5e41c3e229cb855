"""Input size limits. A job that exceeds one is rejected before it starts."""

MAX_HORIZON = 10_000
MAX_PAST_STEPS = 20  # the maximum value of style.memory
MAX_ROWS = 100_000_000
MAX_STATES = 200_000
MAX_ACTIONS = 2_000
MAX_STATE_ACTIONS = 10_000_000  # states × actions
# A column with more distinct non-integer values than this is continuous, not categorical.
MAX_NON_INTEGER_LABELS = 200
MAX_FIBER_ENTRIES = 500_000_000  # constraints of all states × variables
MAX_CATALOG_PLAYERS = 5_000
MAX_HIDDEN_STATES = 2_048
MAX_SYMBOLS = 1_000_000
MAX_BELIEFS = 500_000_000  # events × hypotheses × hidden states, if all beliefs are stored
MAX_POMDP_ENTRIES = 200_000_000  # actions × states × states, or × observations
MAX_PSR_ENTRIES = 200_000_000  # states × actions × reports × rank
MAX_EVENTS = 100_000  # per correction memory, including their intersections
MAX_SIGNATURES = 1_000_000  # enumerated per correction memory
MAX_CONTRACT_RECORDS = 10_000
MAX_CONTRACT_ANSWERS = 10_000_000  # records × futures
MAX_OBSERVED_COLUMNS = 1_000
MAX_BINS = 1_000
MAX_PAIRS = 1_000_000  # episode pairs per audit or promotion test
MAX_LAYERS = 1_000
MAX_GRAPH_POINTS = 100_000  # per layer
MAX_ENUMERATED_CONTROLS = 200_000_000  # paths × horizon × coordinates, for exact coverage
MAX_PLANNED_CONTROLS = 200_000_000  # samples × horizon × coordinates
MAX_SKILL_LABELS = 1_000  # situations, or intents, of a continuous game
MAX_TURNS = 200
MAX_SKILL_STEPS = 100_000_000  # runs × turns
MAX_TD_STEPS = 10_000_000
# Drift on the event clock ignores waiting time, and a rare non-terminating episode adds little
# drift on either clock. So an agent's waits and episodes are limited to this multiple of the
# source policy's.
MAX_SLOWDOWN = 4.0
