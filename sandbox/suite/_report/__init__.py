"""Results and sweeps as an HTML page, JUnit XML and Markdown."""
