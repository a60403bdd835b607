"""Take a run's past steps again: to score one step's samples, or to branch off after it.

Both are ordinary `fit()` calls of the user's trainer, in a scratch folder and with a callback.
"""

from .modes import replay, rewind

__all__ = ["replay", "rewind"]
