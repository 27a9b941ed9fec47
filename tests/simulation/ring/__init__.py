"""A seeded model of a training ring. The real engine and gang rules judge what probes would see of it.

Its eight nodes are shaped on a recording of a real gloo job. Clocks differ by up to two hours, half the verdicts
arrive a tick late, and 3% of polls are missed. One healthy node always holds much of its memory limit, as a decoy.
"""
