"""Lost and held GPU time, its totals, and the nodes on which jobs keep failing. No clock and no I/O."""
