"""What goes on around a module's steps. `defaults.py` lists the callbacks that every run has."""
