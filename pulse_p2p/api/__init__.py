"""The HTTP API of `serve` and the gateway."""
