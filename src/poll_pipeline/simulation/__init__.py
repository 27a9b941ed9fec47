"""Models that feed the real engine and policy."""
