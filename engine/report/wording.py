"""A report in the words and tables that the command line, the tab and the node all show."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..phrases import first_few
from .report import Report

_MOST_NAMED = 12


def spaced(steps: Sequence[int], most: int, kept: int) -> list[int]:
    """At most so many of them, evenly, with the first, the last and `kept`."""
    chosen = {steps[place] for place in np.linspace(0, len(steps) - 1, most).round().astype(int)}
    if kept not in chosen:
        chosen.remove(min(chosen - {steps[0], steps[-1]}, key=lambda step: abs(step - kept)))
    return sorted(chosen | {kept})


def summary(report: Report) -> list[str]:
    step, reason = report.best
    lines = [f"The best save is step {step}. {reason}"]
    if trigger := report.responses.get(report.trigger):
        lines.append(
            f"The response to '{report.trigger}' went from {trigger[0].response:+.1%} to "
            f"{trigger[step].response:+.1%}, and prompts without it have drifted by {report.drift_at(step):.0%}."
        )
    verdicts = {tag: report.verdict(tag) for tag in report.responses}
    if failed := [tag for tag, verdict in verdicts.items() if verdict.startswith("not learned")]:
        lines.append(f"Not learned: {first_few(failed, _MOST_NAMED)}.")
    if left := [tag for tag in report.exposure if tag not in verdicts]:
        named = first_few(left, _MOST_NAMED)
        lines.append(f"Not measured within {report.passes} passes: {named}. Allow more passes to reach them.")
    return lines


def table(report: Report, most_steps: int) -> list[list[str]]:
    """Its first row holds the titles."""
    best = report.best.step
    steps = spaced(report.steps, most_steps, best)
    titles = {0: "Base", best: f"{best} (best)"}
    rows = [["Tag", "Verdict", "Images", "Seen", *(titles.get(step, str(step)) for step in steps), "Error"]]
    for tag, responses in report.responses.items():
        images, seen = report.exposure[tag]
        error = responses[best].error
        figures = [f"{responses[step].response:+.1%}" for step in steps]
        margin = "" if error is None else f"±{error:.1%}"
        rows.append([tag, report.verdict(tag), str(images), f"{seen:.0%}", *figures, margin])
    if report.trigger in report.responses:
        rows.append(["(drift)", "", "", "", *(f"{report.drift_at(step):.0%}" for step in steps), ""])
    held_out = dict(zip(report.steps, report.held_out, strict=True))
    if any(held_out.values()):
        figures = [f"{loss:.4f}" if (loss := held_out[step]) else "" for step in steps]
        rows.append(["(held-out loss)", "", "", "", *figures, ""])
    return rows


def suspect_lines(report: Report) -> list[str]:
    return [f"{one.name}: '{one.tag}' is probably wrong ({one.response:+.1%})" for one in report.suspects]


def describe(report: Report) -> Iterator[str]:
    yield from summary(report)
    yield "\nHow much each tag lowers the loss on its images, at each save:"
    rows = table(report, 6)
    widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
    for tag, verdict, *figures in rows:
        cells = (figure.rjust(width) for figure, width in zip(figures, widths[2:], strict=True))
        yield "  ".join(["", tag.ljust(widths[0]), verdict.ljust(widths[1]), *cells]).rstrip()
    if report.suspects:
        yield ""
        yield from suspect_lines(report)
