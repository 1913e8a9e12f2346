"""Reading one payload together: each reader takes a part from the origin, and the rest from the others."""
