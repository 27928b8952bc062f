"""Playing a passing run again, with something broken."""
