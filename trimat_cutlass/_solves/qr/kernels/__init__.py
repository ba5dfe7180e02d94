"""The kernels of QR, and the plans that are made of them."""
