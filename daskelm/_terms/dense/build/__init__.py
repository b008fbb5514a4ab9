"""Building a hidden layer: drawing its neurons, or shaping them to the target."""
