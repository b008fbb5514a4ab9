"""What a model knows of a table's columns, and how it turns them into standardised inputs."""
