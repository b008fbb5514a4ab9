"""Which rows judge a model, and by what."""
