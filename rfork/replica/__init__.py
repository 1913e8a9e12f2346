"""The replica: finding seeds, and fetching verified chunks from them."""
