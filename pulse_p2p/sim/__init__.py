"""The lossy-WAN simulator: the production scheduler, driven by SimPy."""
