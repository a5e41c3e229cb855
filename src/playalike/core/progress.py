"""Progress callbacks for long-running jobs. The library itself never prints."""

from collections.abc import Callable

# Receives a stage name and its completed fraction in [0, 1], possibly from several threads.
type Progress = Callable[[str, float], None]


def ignore_progress(stage: str, fraction: float) -> None:
    """Do nothing. This is the default `Progress` callback."""


class Stage:
    """A named stage of a job, with `part_count` equally weighted, independent parts."""

    def __init__(self, progress: Progress, name: str, part_count: int = 1) -> None:
        self._progress, self._name, self._fractions = progress, name, [0.0] * part_count
        progress(name, 0)

    def report_progress(self, part_index: int, fraction: float) -> None:
        """Set the completed `fraction` of one part, and report the mean over all parts."""
        self._fractions[part_index] = fraction
        self._progress(self._name, sum(self._fractions) / len(self._fractions))
