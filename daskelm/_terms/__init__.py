"""The terms whose scores add up to a model's. Each kind has a folder."""
