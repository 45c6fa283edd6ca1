"""Run open language models inside a Python process."""

from pyllm.errors import Error

__all__ = ["Error"]
