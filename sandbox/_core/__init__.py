"""The sandbox and its wrappers: agent -> trace -> faults -> cassette -> real tool."""
