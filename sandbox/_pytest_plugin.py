"""The pytest fixture, marker, option and closing summary."""
