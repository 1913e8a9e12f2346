"""The client of rfork-planner, and of RFork's planner."""

from rfork.discovery.planner.client import Planner as Planner
