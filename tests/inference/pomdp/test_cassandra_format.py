import re

import hidden
import numpy as np
import pytest

from playalike import InputError, read_pomdp

DOORS_POMDP = """\
# Two doors.
discount: 0.9
values: cost
states: left right
actions: listen open
observations: 2
start: 0.25 0.75

T: listen
identity
T: open : *
uniform
O: *
0.85 0.15   # by the state that is entered
0.15 0.85
O: open : * : * 0.5
R: * : * : * : * 1
R: open : left : * : * 100
R: open : right
-10 -10
-20 -40
"""


@pytest.fixture
def parse_pomdp(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "doors.pomdp").write_bytes(text.encode())
        return read_pomdp(tmp_path / "doors.pomdp", **options)

    return write_and_read


def test_read_pomdp_applies_wildcards_shorthands_overwrites_and_costs(parse_pomdp):
    model = parse_pomdp(DOORS_POMDP)
    assert (model.states, model.reports, model.discount) == (("left", "right"), (0, 1), 0.9)
    np.testing.assert_allclose(model.rewards, [[-1, -100], [-1, 20]])
    np.testing.assert_allclose(hidden.densify_instrument(model)[:, 1], 0.25)
    np.testing.assert_allclose(model.update([0.5, 0.5], "listen", 0), [0.85, 0.15])


def test_read_pomdp_conditions_observations_on_next_state(parse_pomdp):
    model = parse_pomdp(DOORS_POMDP.replace("identity", "0 1\n1 0"))
    np.testing.assert_allclose(model.predict([1, 0], "listen"), [0.15, 0.85])


def test_read_pomdp_includes_observed_rewards_in_reports(parse_pomdp):
    model = parse_pomdp(DOORS_POMDP, rewards_observed=True)
    assert model.update(model.start, "open", (1, 40)).tolist() == [0, 1]
    np.testing.assert_allclose(model.rewards, parse_pomdp(DOORS_POMDP).rewards)


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("", [0.5, 0.5]),
        ("start: uniform", [0.5, 0.5]),
        ("start: right", [0, 1]),
        ("start: 1", [0, 1]),
        ("start: 1 0", [1, 0]),
        ("start include: left right", [0.5, 0.5]),
        ("start exclude: 1", [1, 0]),
    ],
)
def test_read_pomdp_parses_every_start_syntax(parse_pomdp, line, start):
    assert parse_pomdp(DOORS_POMDP.replace("start: 0.25 0.75", line)).start.tolist() == start


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DOORS_POMDP.replace("\n", "\r\n"),
        DOORS_POMDP.replace("T:", "t :").replace("uniform", "Uniform").replace("cost", "COST"),
        DOORS_POMDP.replace(" : ", ":").replace("\nidentity", " identity"),
        DOORS_POMDP.replace("open : * : * 0.5", "1 :\n * : *\n 5e-1"),
        DOORS_POMDP.replace("uniform", "0.4999 0.4999"),
    ],
)
def test_read_pomdp_tolerates_bom_case_spacing_and_rounding(parse_pomdp, text):
    np.testing.assert_allclose(
        hidden.densify_instrument(parse_pomdp(text)),
        hidden.densify_instrument(parse_pomdp(DOORS_POMDP)),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("discount: 0.9", "discount: 9", r'line 2: "9" is not a number from 0 to 1'),
        ("values: cost", "values: price", 'line 3: values is "price"'),
        ("actions:", "actoins:", r'line 5: "actoins" is not a keyword\. Did you mean "actions"'),
        ("observations: 2\n", "", 'line 8: "observations:" is missing'),
        ("states: left right", "states: 1000000", "line 4: A table would have 1,000,000,000,000"),
        ("states: left right", "states: left left", "line 4: states needs"),
        ("0.25 0.75", "0.25 0.5", "line 7: start sums to 0.75"),
        ("T: open", "T: shut", 'line 11: "shut" is not among the actions'),
        ("T: open", "T: 2", 'line 11: "2" is not among the actions'),
        ("open : *\n", "open : left\n", 'ends without the row "T: open : right"'),
        ("0.15 0.85\n", "0.15 0.5\n", 'line 15: The row "O: listen : right" sums to 0.65'),
        ("0.15 0.85\n", "0.15 O.85\n", 'line 15: "O.85" is not a number'),
        ("0.15 0.85\n", "0.15\n", "line 13: The statement has 3 numbers; expected 4"),
        ("* : * : * : * 1", "* 1", 'line 17: Write "R: action : state : state : observation"'),
        ("* : * : * : * 1", "* : * : * : * nan", 'line 17: "nan" is not a number'),
        ("# Two", "Two", 'line 1: "Two" comes before any keyword'),
        ("T: listen\nidentity", "T: listen", "line 9: The statement has 0 numbers"),
    ],
)
def test_read_pomdp_reports_line_of_malformed_statement(parse_pomdp, old, new, message):
    with pytest.raises(InputError, match=message):
        parse_pomdp(DOORS_POMDP.replace(old, new))


def test_read_pomdp_raises_only_input_errors_on_mutated_files(parse_pomdp):
    rng, tokens = np.random.default_rng(0), DOORS_POMDP.replace("\n", " \n ").split(" ")
    for _ in range(300):
        mutated_tokens = list(tokens)
        mutated_tokens[rng.integers(len(tokens))] = rng.choice(
            ["", ":", "*", "7", "\nT:", "²", *tokens]
        )
        try:
            parse_pomdp(
                " ".join(mutated_tokens[: rng.choice([len(tokens), rng.integers(len(tokens))])])
            )
        except InputError as error:
            message = str(error)
        else:
            continue
        assert "doors.pomdp, line " in message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cost", "costs"),
        ("\n", " "),
        (":", "\n:\n"),
        ("-10", "- 10"),
        ("* 100", "*+100"),
        ("start: 0.25 0.75", "start\ninclude: left right"),
    ],
)
def test_read_pomdp_ignores_whitespace_and_accepts_detached_signs(parse_pomdp, old, new):
    model, expected = (
        parse_pomdp(re.sub("#.*", "", DOORS_POMDP).replace(old, new)),
        parse_pomdp(DOORS_POMDP),
    )
    np.testing.assert_array_equal(model.rewards, expected.rewards)
    np.testing.assert_array_equal(
        hidden.densify_instrument(model), hidden.densify_instrument(expected)
    )


def test_many_observations_of_few_states_are_within_the_limit(tmp_path):
    text = "states: 2 actions: 1 observations: 20000 T: 0 identity O: 0 uniform"
    (tmp_path / "wide.pomdp").write_text(text)
    assert len(read_pomdp(tmp_path / "wide.pomdp").reports) == 20_000
