"""Places on a disk or at a URL, and outputs that appear there whole."""
