"""The hidden layer: its neurons, and the ways to build one."""
