"""Checks of what a trial spent. A limit that is met exactly is kept."""

from pytest_kbench.checks.shape import Misshapen
from pytest_kbench.checks.work import Finding, Params, Work


def max_cost(work: Work, params: Params) -> Finding:
    # A sum of prices is a hair off in binary.
    return _within(round(work.cost_usd, 10), params.get("max_usd", params.get("max")), "USD")


def validate_max_cost(params: Params) -> None:
    if not params:
        raise Misshapen((), "`max_usd` is missing. Add it.")


def max_turns(work: Work, params: Params) -> Finding:
    return _within(len(work.model_calls), params["max"], "model calls")


def max_duration(work: Work, params: Params) -> Finding:
    return _within(round(work.duration_s, 3), params["max_seconds"], "s")


def _within(spent: float, limit: float, unit: str) -> Finding:
    return (
        spent <= limit,
        f"{spent:g} {unit}, {'within' if spent <= limit else 'over'} the limit of {limit:g}",
    )
