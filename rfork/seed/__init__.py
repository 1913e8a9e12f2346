"""The seed: publications, and the servers that offer them."""
