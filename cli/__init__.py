"""The `coview` command."""
