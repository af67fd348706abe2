"""The model: a tree of layers that call their children. It is wired here, once, with no Flax.

Each layer is built around a dictionary of parameters and is a pytree. `jaxbart.nn` has the same
classes as Flax modules, which turn into these to run. `functions.py` runs them on dictionaries.
"""
