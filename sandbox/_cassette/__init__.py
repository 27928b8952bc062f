"""The file format, its atomic save and state-aware matching."""
