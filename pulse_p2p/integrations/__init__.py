"""Trainers, torch models and inference engines."""
