"""What a suite is asked to do."""
