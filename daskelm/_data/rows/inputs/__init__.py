"""From a user's containers to aligned runs of rows."""
