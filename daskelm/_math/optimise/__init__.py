"""Minimisers of penalised losses, in memory."""
