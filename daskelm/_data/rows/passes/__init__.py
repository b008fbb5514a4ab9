"""Running a pass: its tasks, its progress and its record."""
