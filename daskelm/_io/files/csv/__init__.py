"""Reading CSV and TSV files."""
