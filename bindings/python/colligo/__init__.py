"""Collective communication on NumPy arrays and anything else with DLPack or the buffer protocol."""
