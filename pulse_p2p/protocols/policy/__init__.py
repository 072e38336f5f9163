"""Rules that the core, the store and the simulator share: what to make, keep and fetch."""
