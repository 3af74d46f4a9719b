"""Sweeps, studies and their statistics."""
