"""Does OrcaSAQ convert each architecture and each release line? Tiny random models, judged in the real runtimes.

A replica is a tiny release. Its control is a float folder that holds the same values, which a runtime loads without
the converter. A runtime judges builds only if its load of the control gives the oracle's logits.
"""

from .judging import Outcome, Verdict, check, check_architecture, check_line, judge_build
from .recipes import Oracle, architectures, lines
from .replicas import Replica, architecture_replica, line_replica
from .runtimes import TOKEN_IDS, Loaded

__all__ = [
    "TOKEN_IDS",
    "Loaded",
    "Oracle",
    "Outcome",
    "Replica",
    "Verdict",
    "architecture_replica",
    "architectures",
    "check",
    "check_architecture",
    "check_line",
    "judge_build",
    "line_replica",
    "lines",
]
