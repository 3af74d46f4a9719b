"""Completion of reward tables from biased, noisy observations."""
