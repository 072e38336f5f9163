"""Peer-to-peer delivery of RL model weights as lossless sparse patches."""
