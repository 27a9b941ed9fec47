"""Fits a verdict's stacks into a place that has only so many bytes."""

import json
from dataclasses import asdict

from poll_pipeline.model.stacks import MAX_FRAMES, MAX_STACKS, with_stacks_cut
from poll_pipeline.verdict import Verdict

# Stacks, and frames in each. Depth goes first, since the user's own frame is always kept.
_CUTS = (
    (MAX_STACKS, MAX_FRAMES),
    (MAX_STACKS, 8),
    (MAX_STACKS, 4),
    (4, 4),
    (3, 3),
    (2, 2),
    (1, 2),
    (1, 1),
)


def with_stacks_within(verdict: Verdict, most_bytes: int) -> Verdict:
    """With as much of its stacks as adds at most that much to its compact JSON."""
    cuts = (with_stacks_cut(verdict, stacks, frames) for stacks, frames in _CUTS)
    return next((cut for cut in cuts if _size(cut) <= most_bytes), None) or with_stacks_cut(verdict, 0)


def _size(verdict: Verdict) -> int:
    stacks = (*verdict.evidence.stacks, *(verdict.gang.stacks if verdict.gang else ()))
    return sum(len(json.dumps(asdict(stack), separators=(",", ":"))) + 1 for stack in stacks)
