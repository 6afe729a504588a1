"""A source's images, annotations and table as rows, and the split of each row."""
