"""Minimisers of penalised losses: APG, L-BFGS, elastic-net solvers and first-order methods."""
