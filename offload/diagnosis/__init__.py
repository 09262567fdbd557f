"""The checks behind `offload doctor`: whether this machine is ready for offloading, and what to do if not."""

from collections.abc import Sequence
from dataclasses import dataclass

from offload.diagnosis.directory import check_directory
from offload.diagnosis.finding import Finding, Status
from offload.diagnosis.machine import check_machine, current_gpu

__all__ = ["Diagnosis", "Finding", "Status", "diagnose"]


@dataclass(frozen=True)
class Diagnosis:
    """The findings on each scratch directory, and on the machine as a whole."""

    directories: dict[str, list[Finding]]
    machine: list[Finding]

    @property
    def ready(self) -> bool:
        return all(map(_has_no_error, [*self.directories.values(), self.machine]))


def diagnose(directories: Sequence[str]) -> Diagnosis:
    gpu = current_gpu()
    by_directory = {directory: list(check_directory(directory, gpu)) for directory in directories}
    usable = (directory for directory, findings in by_directory.items() if _has_no_error(findings))
    return Diagnosis(by_directory, check_machine(gpu, next(usable, None)))


def _has_no_error(findings: Sequence[Finding]) -> bool:
    return all(finding.status is not Status.ERROR for finding in findings)
