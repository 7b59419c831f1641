"""How each kind of leaf in a state is saved and loaded."""
