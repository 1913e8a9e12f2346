"""Transfer agents in two processes, and the cases that every back end passes."""
