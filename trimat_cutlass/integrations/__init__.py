"""Bridges to other libraries. Each is imported only when it is needed."""
