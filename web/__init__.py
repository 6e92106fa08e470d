"""The HTTP routes and the explorer."""
