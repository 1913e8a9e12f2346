"""The Helm chart, a real API server, and stand-ins for the rest of a cluster."""
