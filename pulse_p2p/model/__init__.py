"""A live model that moves between versions."""
