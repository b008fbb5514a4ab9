"""Fitting, updating and merging models."""
