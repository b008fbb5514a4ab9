"""From the user's data to blocks of numbers, and the roles that rows have in a fit."""
