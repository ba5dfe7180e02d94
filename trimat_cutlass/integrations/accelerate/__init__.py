"""Runs PyTorch's own calls on this library. docs/accelerate.md says which, and how."""

from ._report import Report
from ._switch import Acceleration, accelerate, is_available

__all__ = ["Acceleration", "Report", "accelerate", "is_available"]
