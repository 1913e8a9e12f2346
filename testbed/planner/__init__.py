"""Real planners and Redis servers, and what to send them."""
