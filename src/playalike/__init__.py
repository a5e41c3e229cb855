"""Agents that play like a given player, only better, with a certificate of both.

Public names load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from playalike.core.errors import InputError as InputError
    from playalike.core.errors import NotConvergedError as NotConvergedError
    from playalike.core.intervals import Estimate as Estimate
    from playalike.data.readers.minari import read_minari as read_minari
    from playalike.evaluation.certificate import Audit as Audit
    from playalike.evaluation.certificate import Certificate as Certificate
    from playalike.evaluation.frontier_points import Frontier as Frontier
    from playalike.evaluation.promotion_tests import Decision as Decision
    from playalike.evaluation.promotion_tests import pairs_needed as pairs_needed
    from playalike.evaluation.promotion_tests import promotion_margin as promotion_margin
    from playalike.evaluation.promotion_tests import promotion_test as promotion_test
    from playalike.inference.hmm.catalog import Catalog as Catalog
    from playalike.inference.hmm.evidence_tree import EvidenceTree as EvidenceTree
    from playalike.inference.hmm.expectation_maximization import ModeFit as ModeFit
    from playalike.inference.hmm.expectation_maximization import baum_welch as baum_welch
    from playalike.inference.hmm.posteriors import Beliefs as Beliefs
    from playalike.inference.hmm.posteriors import filtered as filtered
    from playalike.inference.hmm.posteriors import log_likelihood as log_likelihood
    from playalike.inference.hmm.posteriors import smoothed as smoothed
    from playalike.inference.hmm.storage_error import posterior_error as posterior_error
    from playalike.inference.hmm.temporal import Delay as Delay
    from playalike.inference.hmm.temporal import SignModel as SignModel
    from playalike.inference.hmm.temporal import estimate_delay as estimate_delay
    from playalike.inference.hmm.temporal import lagged_score as lagged_score
    from playalike.inference.identification.results import Identification as Identification
    from playalike.inference.identification.results import Suspect as Suspect
    from playalike.inference.identification.store import Change as Change
    from playalike.inference.pomdp.bisimulation import Refinement as Refinement
    from playalike.inference.pomdp.bisimulation import Witness as Witness
    from playalike.inference.pomdp.bisimulation import quotient as quotient
    from playalike.inference.pomdp.bisimulation import refine as refine
    from playalike.inference.pomdp.bisimulation import witness as witness
    from playalike.inference.pomdp.cassandra_format import read_pomdp as read_pomdp
    from playalike.inference.pomdp.contracts import MemoryCode as MemoryCode
    from playalike.inference.pomdp.contracts import MemoryContract as MemoryContract
    from playalike.inference.pomdp.contracts import lossy_bits as lossy_bits
    from playalike.inference.pomdp.correction import CorrectionMemory as CorrectionMemory
    from playalike.inference.pomdp.correction import OccupancyMemory as OccupancyMemory
    from playalike.inference.pomdp.history_bound import HistoryBound as HistoryBound
    from playalike.inference.pomdp.instrument import Instrument as Instrument
    from playalike.inference.pomdp.psr import PSR as PSR
    from playalike.inference.pomdp.psr_from_logs import learn_psr as learn_psr
    from playalike.inference.pomdp.sufficiency import LostCorrection as LostCorrection
    from playalike.inference.pomdp.sufficiency import Sufficiency as Sufficiency
    from playalike.inference.pomdp.sufficiency import report_sufficiency as report_sufficiency
    from playalike.planning.mpc.graph import Coverage as Coverage
    from playalike.planning.mpc.graph import TensorGraph as TensorGraph
    from playalike.planning.mpc.planner import TensorPlanner as TensorPlanner
    from playalike.planning.skills.agent import SkillAgent as SkillAgent
    from playalike.planning.skills.game import ContinuousGame as ContinuousGame
    from playalike.planning.skills.improve import SkillImprovement as SkillImprovement
    from playalike.planning.skills.improve import improve_skills as improve_skills
    from playalike.planning.td.agent import TDMTP as TDMTP
    from playalike.runtime.agent import Agent as Agent
    from playalike.runtime.agent import load as load
    from playalike.runtime.engines.game import Game as Game
    from playalike.runtime.engines.recording import record as record
    from playalike.runtime.engines.seat import Seat as Seat
    from playalike.tabular.aliasing.diagnosis import Diagnosis as Diagnosis
    from playalike.tabular.aliasing.memory_checks import HorizonGap as HorizonGap
    from playalike.tabular.aliasing.memory_checks import Probe as Probe
    from playalike.tabular.aliasing.memory_checks import Uncertainty as Uncertainty
    from playalike.tabular.aliasing.memory_checks import (
        conditional_uncertainty as conditional_uncertainty,
    )
    from playalike.tabular.aliasing.memory_checks import horizon_gap as horizon_gap
    from playalike.tabular.aliasing.memory_checks import memory_ablation as memory_ablation
    from playalike.tabular.aliasing.memory_checks import memory_horizon as memory_horizon
    from playalike.tabular.aliasing.memory_checks import probe_memory as probe_memory
    from playalike.tabular.branching import BranchCertificate as BranchCertificate
    from playalike.tabular.branching import BranchingAgent as BranchingAgent
    from playalike.tabular.drift.measure import measure_drift as measure_drift
    from playalike.tabular.fibers.checker import FiberCheck as FiberCheck
    from playalike.tabular.fibers.checker import check_fiber as check_fiber
    from playalike.tabular.fibers.geometry import NullspaceStep as NullspaceStep
    from playalike.tabular.fibers.geometry import Optimality as Optimality
    from playalike.tabular.fibers.geometry import nullspace_step as nullspace_step
    from playalike.tabular.fibers.geometry import optimality as optimality
    from playalike.tabular.fibers.headroom import Headroom as Headroom
    from playalike.tabular.fibers.headroom import headroom as headroom
    from playalike.tabular.fibers.infeasibility import EmptyFiberError as EmptyFiberError
    from playalike.tabular.fibers.signatures import kernel_of as kernel_of
    from playalike.tabular.fibers.signatures import signature as signature
    from playalike.tabular.fibers.solution import FiberSolution as FiberSolution
    from playalike.tabular.fibers.solve import solve_fiber as solve_fiber
    from playalike.tabular.fibers.solve import solve_unconstrained as solve_unconstrained
    from playalike.tabular.fibers.world_elimination import plausible_worlds as plausible_worlds
    from playalike.tabular.mdp.arena import Arena as Arena
    from playalike.tabular.mdp.arena import arena as arena
    from playalike.tabular.mdp.semantics import Semantics as Semantics
    from playalike.tabular.mdp.world import World as World
    from playalike.tabular.optimization.known_world import Improvement as Improvement
    from playalike.tabular.optimization.known_world import improve as improve
    from playalike.workflows.archive import Archive as Archive
    from playalike.workflows.audit import audit as audit
    from playalike.workflows.auditing.ledger import Entry as Entry
    from playalike.workflows.auditing.ledger import Ledger as Ledger
    from playalike.workflows.diagnose import diagnose as diagnose
    from playalike.workflows.evolve import evolve as evolve
    from playalike.workflows.frontier import frontier as frontier
    from playalike.workflows.frontier import frontier_from_logs as frontier_from_logs
    from playalike.workflows.identify import identify as identify
    from playalike.workflows.improve import Outcome as Outcome
    from playalike.workflows.improve import improve_from_logs as improve_from_logs
    from playalike.workflows.play import Scores as Scores
    from playalike.workflows.play import play as play
    from playalike.workflows.promote import Promotion as Promotion
    from playalike.workflows.promote import promote as promote
    from playalike.workflows.roster import Member as Member
    from playalike.workflows.roster import improve_roster as improve_roster
    from playalike.workflows.verify import Verification as Verification
    from playalike.workflows.verify import verify as verify

_HOMES = {
    "Agent": "runtime.agent",
    "Archive": "workflows.archive",
    "Arena": "tabular.mdp.arena",
    "Audit": "evaluation.certificate",
    "Beliefs": "inference.hmm.posteriors",
    "BranchCertificate": "tabular.branching",
    "BranchingAgent": "tabular.branching",
    "Catalog": "inference.hmm.catalog",
    "Certificate": "evaluation.certificate",
    "Change": "inference.identification.store",
    "ContinuousGame": "planning.skills.game",
    "CorrectionMemory": "inference.pomdp.correction",
    "Coverage": "planning.mpc.graph",
    "Decision": "evaluation.promotion_tests",
    "Delay": "inference.hmm.temporal",
    "Diagnosis": "tabular.aliasing.diagnosis",
    "EmptyFiberError": "tabular.fibers.infeasibility",
    "Entry": "workflows.auditing.ledger",
    "Estimate": "core.intervals",
    "EvidenceTree": "inference.hmm.evidence_tree",
    "FiberCheck": "tabular.fibers.checker",
    "FiberSolution": "tabular.fibers.solution",
    "Frontier": "evaluation.frontier_points",
    "Game": "runtime.engines.game",
    "Headroom": "tabular.fibers.headroom",
    "HistoryBound": "inference.pomdp.history_bound",
    "HorizonGap": "tabular.aliasing.memory_checks",
    "Identification": "inference.identification.results",
    "Improvement": "tabular.optimization.known_world",
    "InputError": "core.errors",
    "Instrument": "inference.pomdp.instrument",
    "Ledger": "workflows.auditing.ledger",
    "LostCorrection": "inference.pomdp.sufficiency",
    "Member": "workflows.roster",
    "MemoryCode": "inference.pomdp.contracts",
    "MemoryContract": "inference.pomdp.contracts",
    "ModeFit": "inference.hmm.expectation_maximization",
    "NotConvergedError": "core.errors",
    "NullspaceStep": "tabular.fibers.geometry",
    "OccupancyMemory": "inference.pomdp.correction",
    "Optimality": "tabular.fibers.geometry",
    "Outcome": "workflows.improve",
    "PSR": "inference.pomdp.psr",
    "Probe": "tabular.aliasing.memory_checks",
    "Promotion": "workflows.promote",
    "Refinement": "inference.pomdp.bisimulation",
    "Scores": "workflows.play",
    "Seat": "runtime.engines.seat",
    "Semantics": "tabular.mdp.semantics",
    "SignModel": "inference.hmm.temporal",
    "SkillAgent": "planning.skills.agent",
    "SkillImprovement": "planning.skills.improve",
    "Sufficiency": "inference.pomdp.sufficiency",
    "Suspect": "inference.identification.results",
    "TDMTP": "planning.td.agent",
    "TensorGraph": "planning.mpc.graph",
    "TensorPlanner": "planning.mpc.planner",
    "Uncertainty": "tabular.aliasing.memory_checks",
    "Verification": "workflows.verify",
    "Witness": "inference.pomdp.bisimulation",
    "World": "tabular.mdp.world",
    "arena": "tabular.mdp.arena",
    "audit": "workflows.audit",
    "baum_welch": "inference.hmm.expectation_maximization",
    "check_fiber": "tabular.fibers.checker",
    "conditional_uncertainty": "tabular.aliasing.memory_checks",
    "diagnose": "workflows.diagnose",
    "estimate_delay": "inference.hmm.temporal",
    "evolve": "workflows.evolve",
    "filtered": "inference.hmm.posteriors",
    "frontier": "workflows.frontier",
    "frontier_from_logs": "workflows.frontier",
    "headroom": "tabular.fibers.headroom",
    "horizon_gap": "tabular.aliasing.memory_checks",
    "identify": "workflows.identify",
    "improve": "tabular.optimization.known_world",
    "improve_from_logs": "workflows.improve",
    "improve_roster": "workflows.roster",
    "improve_skills": "planning.skills.improve",
    "kernel_of": "tabular.fibers.signatures",
    "lagged_score": "inference.hmm.temporal",
    "learn_psr": "inference.pomdp.psr_from_logs",
    "load": "runtime.agent",
    "log_likelihood": "inference.hmm.posteriors",
    "lossy_bits": "inference.pomdp.contracts",
    "measure_drift": "tabular.drift.measure",
    "memory_ablation": "tabular.aliasing.memory_checks",
    "memory_horizon": "tabular.aliasing.memory_checks",
    "nullspace_step": "tabular.fibers.geometry",
    "optimality": "tabular.fibers.geometry",
    "pairs_needed": "evaluation.promotion_tests",
    "plausible_worlds": "tabular.fibers.world_elimination",
    "play": "workflows.play",
    "posterior_error": "inference.hmm.storage_error",
    "probe_memory": "tabular.aliasing.memory_checks",
    "promote": "workflows.promote",
    "promotion_margin": "evaluation.promotion_tests",
    "promotion_test": "evaluation.promotion_tests",
    "quotient": "inference.pomdp.bisimulation",
    "read_minari": "data.readers.minari",
    "read_pomdp": "inference.pomdp.cassandra_format",
    "record": "runtime.engines.recording",
    "refine": "inference.pomdp.bisimulation",
    "report_sufficiency": "inference.pomdp.sufficiency",
    "signature": "tabular.fibers.signatures",
    "smoothed": "inference.hmm.posteriors",
    "solve_fiber": "tabular.fibers.solve",
    "solve_unconstrained": "tabular.fibers.solve",
    "verify": "workflows.verify",
    "witness": "inference.pomdp.bisimulation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'playalike' has no attribute {name!r}")
    return getattr(import_module(f"playalike.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
