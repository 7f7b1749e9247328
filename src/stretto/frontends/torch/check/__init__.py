"""Checks a capture against the model itself, by running both in PyTorch on a few calls in a row.

Tracing cannot see all that Python does. Only a difference that rounding cannot explain is a refusal. A call that
either side cannot run, or that would take too long, proves nothing and is passed over.
"""

from dataclasses import replace

from stretto.frontends.torch.capture import Capture
from stretto.frontends.torch.check import calls, diagnosis
from stretto.frontends.torch.check.reliance import with_reliances
from stretto.frontends.torch.check.runs import Sides, isolated
from stretto.frontends.torch.source import Source


def checked(source: Source, captured: Capture) -> Source:
    """`source`, whose signature now refuses the calls that the trace is wrong for. Raises if it is wrong for any."""
    points, sides = calls.points(source, captured), Sides(source, captured)
    pending = calls.in_a_row(source, captured, points)
    with isolated(source.device):
        if captured.changes_python and pending:
            diagnosis.compare(replace(sides, hurries=True), pending[:1] * 4)
        while pending:  # What earlier calls left behind may be why one fails, so it gets a fresh start.
            pending = pending[max(1, diagnosis.compare(sides, pending)) :]
        return replace(source, signature=with_reliances(sides, [near for near, _ in points]))
