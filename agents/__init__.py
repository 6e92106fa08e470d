"""The stages, their tables, and the two engines that run them."""
