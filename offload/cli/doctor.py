"""Checks whether this machine is ready for offloading. Exits with 0 wherever offloading can work."""

import argparse
from dataclasses import asdict

from offload.cli.arguments import DIRECTORY_HELP
from offload.cli.output import print_json, say
from offload.diagnosis import Diagnosis, Finding, Status, diagnose
from offload.paths import resolve_directories

_SCHEMA = 1
_LABELS = {"direct_io": "direct I/O", "gpudirect": "GPUDirect", "gpu": "GPU", "dali": "DALI"}
_STYLES = {Status.WARNING: "yellow", Status.ERROR: "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", nargs="*", metavar="DIR", help=DIRECTORY_HELP)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose(resolve_directories(arguments.directories or None))
    if arguments.json:
        print_json(_SCHEMA, {"ready": diagnosis.ready, **asdict(diagnosis)})
    else:
        _print_report(diagnosis)
    return 0 if diagnosis.ready else 1


def _print_report(diagnosis: Diagnosis) -> None:
    for title, findings in [*diagnosis.directories.items(), ("This machine", diagnosis.machine)]:
        say(title, style="bold")
        for finding in findings:
            _print_finding(finding)
        say()
    say("Ready to offload." if diagnosis.ready else "Not ready: see the errors above.", style="bold")


def _print_finding(finding: Finding) -> None:
    label = _LABELS.get(finding.check, finding.check.replace("_", " "))
    margin = f"  {finding.status:<9}{label:<15}"
    # Where several things are missing, each has a line in both the detail and the remedy.
    details, remedies = finding.detail.splitlines(), (finding.remedy or "").splitlines()
    for detail in details:
        say(margin + detail, style=_STYLES.get(finding.status))
        margin = " " * len(margin)
        if remedies:
            say(f"{margin}  -> {remedies.pop(0)}", style="dim")
