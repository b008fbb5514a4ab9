"""How models and checkpoints are stored, kept apart from the classes that they are read into."""
