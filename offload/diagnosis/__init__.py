"""Whether this machine is ready for offloading, and what to do where it is not."""

from collections.abc import Sequence
from dataclasses import dataclass

from offload.diagnosis.directory import check_directory
from offload.diagnosis.finding import Finding, Status
from offload.diagnosis.machine import check_machine, current_gpu

__all__ = ["Diagnosis", "Finding", "Status", "diagnose"]


@dataclass(frozen=True)
class Diagnosis:
    directories: dict[str, list[Finding]]
    machine: list[Finding]

    @property
    def ready(self) -> bool:
        groups = [*self.directories.values(), self.machine]
        return all(finding.status is not Status.ERROR for group in groups for finding in group)


def diagnose(directories: Sequence[str]) -> Diagnosis:
    gpu = current_gpu()
    by_directory = {directory: list(check_directory(directory, gpu)) for directory in directories}
    usable = [
        directory
        for directory, findings in by_directory.items()
        if all(finding.status is not Status.ERROR for finding in findings)
    ]
    return Diagnosis(by_directory, check_machine(gpu, usable[0] if usable else None))
