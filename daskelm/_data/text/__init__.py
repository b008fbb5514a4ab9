"""What cells of text mean: amounts, dates, durations and time zones."""
