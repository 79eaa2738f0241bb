"""How good a table of probabilities is, and how it differs from another. Every row has a weight.

`measure` takes whole arrays. A larger table goes through `Tally`, a chunk at a time.
"""

from distcal.metrics.measures import Measures
from distcal.metrics.whole import measure

__all__ = ["Measures", "measure"]
