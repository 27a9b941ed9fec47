"""A seeded model of a training ring. The real engine and gang rules judge what probes would see of it."""
