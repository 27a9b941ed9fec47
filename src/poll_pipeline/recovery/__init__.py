"""Recovery of stalled jobs: a pure policy, and the actions that carry it out."""
