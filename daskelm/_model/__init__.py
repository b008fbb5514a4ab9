"""A fitted model, and what it computes for rows: predictions, intervals and metrics."""
