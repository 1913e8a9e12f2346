"""Loads among real processes, while seeds, fellow readers and storage fail at random."""
