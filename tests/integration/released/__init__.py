"""What the release offered still works. Today's code is touched only through its public surface."""
