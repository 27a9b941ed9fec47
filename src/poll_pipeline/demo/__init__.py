"""Real processes and a loopback server, for the real engine to judge."""
