"""Patches: what turns one version's blocks into the next one's."""
