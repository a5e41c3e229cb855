"""Errors, validation, labels, arrays, numerical kernels, files and executors.

The modules that the agent runtime imports need only the standard library.
"""
