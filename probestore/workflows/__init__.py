"""`run`, `evaluate`, `recalibrate` and `sweep`, and the files in their output directories."""
