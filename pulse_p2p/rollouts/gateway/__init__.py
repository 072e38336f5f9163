"""The trainer's endpoint: OpenAI's routes in front, and volunteers behind.

settings    what a user may choose
service     puts it together, as the role of a node
relay       carries out the decisions of rollouts/core/dispatcher.py
calls       a client's request, and each volunteer's attempt at it
versions    what the gateway needs to know of the run's versions
evidence    the replies for which volunteers were dropped
checks      the verifier, which alone needs torch
client      asks a gateway for a batch of rollouts
trl         the `rollout_func` for TRL's GRPOTrainer
"""
