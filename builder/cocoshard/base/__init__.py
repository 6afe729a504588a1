"""What every other layer shares: errors, problems, options and small helpers."""
