"""Modules, roles and impostors for forks through the Python API."""
