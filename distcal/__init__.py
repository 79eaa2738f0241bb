"""Move class probabilities to known totals, keeping the order within every class.

Given scores P, row weights w and totals T, distcal minimises ½ Σ wᵢ‖Qᵢ − Pᵢ‖² over the tables Q
whose rows are probability vectors, whose weighted class totals are T, and in which no row
overtakes another within any class. The public API is the names in `__init__.pyi`, each imported
when first used, and those of `distcal.calibrators`, `distcal.metrics` and `distcal.airflow`.
"""

import lazy_loader

from distcal import build  # noqa: F401  It must read the source before any of it runs.

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("calibrators", "metrics")]
