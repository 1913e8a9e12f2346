"""Live updates, for any engine: publishing a version, staging it on a replica, applying it, and rolling it out."""
