"""The implementation. `core/interfaces.py` is the module to read first."""
