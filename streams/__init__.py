"""The paper as pure functions: arrays in, arrays out, with no I/O and no clock."""
