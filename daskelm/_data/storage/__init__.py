"""Files and folders on a disk or at a URL, and outputs that appear there only when complete."""
