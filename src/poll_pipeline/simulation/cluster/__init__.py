"""A model cluster on which to try a recovery policy. docs/simulate.md gives its assumptions."""
