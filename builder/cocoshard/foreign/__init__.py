"""Data files that other programs wrote: giving them state files, or their features back."""
