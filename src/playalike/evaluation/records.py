"""The certificate's records of the gain estimator and of its specification tests."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

type Estimator = Literal["one-step TD", "multi-step TD", "per-decision doubly robust"]

# The significance level of each comparison between two estimates.
TEST_LEVEL = 0.01


class AssumptionTest(BaseModel):
    """The result of one test. `detail` describes the test, and gives the unit of `effect`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    passed: bool
    p_value: float | None
    effect: float
    detail: str


class Evaluation(BaseModel):
    """The estimator, and the tests that selected it.

    Attributes:
        estimator: None if the clone failed a test, so that no agent was proposed.
        step_size: the fraction of the proposed change that the evidence covers.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    estimator: Estimator | None
    step_size: float
    tests: list[AssumptionTest]
