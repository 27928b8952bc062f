"""Results and sweeps as an HTML page, JUnit XML, Markdown and plain data."""
