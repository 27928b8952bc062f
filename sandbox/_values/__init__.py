"""The words that every layer shares: errors, calls, stored values and secrets."""
