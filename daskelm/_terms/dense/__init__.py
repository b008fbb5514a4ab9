"""The papers' ELM: a hidden layer and its linear read-out."""
