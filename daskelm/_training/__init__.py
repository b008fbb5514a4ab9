"""Which passes a fit makes, and what is chosen from them."""
