"""One class for each kind of order, with its column step, and the choice among them."""

from distcal.options import Options
from distcal.orders.bands import Banded
from distcal.orders.sorted import Penalised, Slack, Strict, Unordered
from distcal.problem.engine import Order


def order_for(options: Options) -> Order:
    if options.method == "rake":
        return Unordered(options.ties, options.ties)
    if options.penalty is not None:
        return Penalised(options.tie_rule, options.ties, penalty=options.penalty)
    if options.bands:
        return Banded(options.ties, bands=options.bands)
    return Slack(options.ties, slack=options.slack) if options.slack else Strict(options.ties)
