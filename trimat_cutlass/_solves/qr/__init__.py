"""The QR factorization by Householder reflectors, and least squares."""
