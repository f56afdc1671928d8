"""A backend for Triton, whose entry point leads here.

Triton imports `compiler` and `driver` whenever it is imported itself, so they leave PyTorch alone until
they are used.
"""
