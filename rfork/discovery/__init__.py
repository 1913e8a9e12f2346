"""How a process finds its peers. `peers.py` has the table that uses the methods in the other modules."""
