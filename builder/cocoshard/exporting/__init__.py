"""An export's rows and destination, and the comparison of a dataset with its source."""
