"""HTTP client and server, the token, TLS and addresses."""
