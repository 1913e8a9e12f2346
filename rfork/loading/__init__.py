"""One load, from the first look-up to the report."""
