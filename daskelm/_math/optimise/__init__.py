"""Minimisers of penalised losses: proximal gradients, L-BFGS, active sets and first-order steps."""
