"""Playing trials, on any executor."""
