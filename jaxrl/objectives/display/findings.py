"""What happened to a split's records, reason by reason."""

from collections.abc import Sequence

from jaxrl.data.store.report import SKIPPED, Report, is_kept
from jaxrl.objectives.display.shown import Places, ShownFinding, Split


def summarise_split(name: str, report: Report, warnings: Sequence[str] = ()) -> Split:
    """Lists a report's findings, with the records that are left out first."""
    _, *remarks = report.summary()
    remarks += [f"{file.source}: {remark}." for file in report.files for remark in file.remarks]
    if report.unused_fields:
        remarks.append(f"These fields are not used: {', '.join(map(repr, report.unused_fields))}.")
    findings = [
        ShownFinding(
            reason,
            kept=is_kept(reason),
            count=len(numbers),
            places=[Places(x.source, x.unit, sorted(x.findings[reason])) for x in report.files if reason in x.findings],
            errors=[error for file in report.files for error in file.errors] if reason == SKIPPED else [],
        )
        for reason, numbers in report.findings.items()
    ]
    findings.sort(key=lambda finding: (finding.kept, -finding.count))
    return Split(name, report.source, report.read, report.kept, report.shapes, [*remarks, *warnings], findings)
