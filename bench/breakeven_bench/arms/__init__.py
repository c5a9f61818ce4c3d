"""The three-arm benchmark: A off with no reuse, B on with no reuse, C on with reuse.

A against B is the tax, and B against C the benefit.
"""
