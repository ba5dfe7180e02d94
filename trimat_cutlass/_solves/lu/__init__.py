"""LU with partial pivoting, and the solves, inverses and determinants that come from it."""
