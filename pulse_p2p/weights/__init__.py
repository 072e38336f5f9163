"""Checkpoints as named blocks, and the weights ids that name them."""
