"""Which records and which peers to believe."""
