"""What came of a run, and how it compares with another."""
