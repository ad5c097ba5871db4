"""What every layer shares, and what needs no torch: keys, causes, records, patterns, messages and the user's files."""
