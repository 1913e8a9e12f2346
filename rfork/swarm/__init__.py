"""Offering, finding, fetching and electing, for any payload. No torch."""
