"""The running node: one trio task drives the scheduler between the store and the network."""
