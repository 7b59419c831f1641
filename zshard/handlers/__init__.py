"""How each kind of leaf in a state is saved and loaded.

To support a new type, add a file named `*_handler.py` that calls `table.register`. The table finds
the file by itself. `base.py` says what a handler must do.
"""
