"""The parts of paths.py: its inputs, its provider, the code under test, the floors and the list of paths."""
