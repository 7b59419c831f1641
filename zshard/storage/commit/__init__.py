"""Making an output appear whole and vanish whole. Each store chooses one of these protocols."""
