"""A model in facts, words and charts, for the commands and the estimators alike."""
