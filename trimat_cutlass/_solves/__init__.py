"""Triangular solves, inverses and Cholesky factors."""
