"""Each format that zshard reads or writes, as arrays for the engine."""
