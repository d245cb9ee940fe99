from collections import Counter

# These have no tests, and need torch.
collect_ignore = ["inputs.py", "exports.py"]


def pytest_terminal_summary(terminalreporter):
    """Counts the draws by their outcome."""

    def reports(*outcomes):
        found = (report for outcome in outcomes for report in terminalreporter.getreports(outcome))
        return [report for report in found if "test_combinations.py::" in report.nodeid]

    passed = Counter("refused" if "refused" in report.nodeid else "trained" for report in reports("passed"))
    failed = len(reports("failed", "error"))
    if passed or failed:
        terminalreporter.line(f"Draws: {passed['trained']} trained, {passed['refused']} refused, {failed} failed.")
