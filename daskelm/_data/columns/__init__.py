"""What a table's columns hold, and how they become standardised inputs."""
