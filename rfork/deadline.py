"""The former home of two functions of `rfork.threads`."""

from rfork.threads import ask_each, within

__all__ = ["ask_each", "within"]
