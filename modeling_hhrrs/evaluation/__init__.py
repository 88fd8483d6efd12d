"""Inference over files, metrics, and the comparison of systems."""
