"""The geometry of the page's risk-coverage curve."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

_COVERAGE_TICKS = (0, 0.25, 0.5, 0.75, 1)
_MAX_RISK_INTERVAL_COUNT = 5
_RISK_HEADROOM = 1.1  # keeps the highest risk and the limit off the top edge
_RISK_TICK_STEPS = (1, 2, 5, 10)


def build_risk_coverage_chart(acceptance: Mapping[str, Any], width: int, height: int) -> dict[str, Any]:
    """Return the curve, its ticks, the error limit and the certified point, in SVG coordinates.

    Args:
        acceptance: A result of `compute_acceptance_figures`.
        width, height: The size of the plot area.
    """
    coverages = acceptance["coverage"]
    risks = acceptance["risk"]
    highest_risk = max(acceptance["max_error_rate"], *risks)
    locator = MaxNLocator(_MAX_RISK_INTERVAL_COUNT, steps=_RISK_TICK_STEPS)
    risk_ticks = [float(tick) for tick in locator.tick_values(0, min(1, _RISK_HEADROOM * highest_risk))]

    def to_svg_x(coverage: float) -> float:
        return round(width * coverage, 1)

    def to_svg_y(risk: float) -> float:
        return round(height * (1 - risk / risk_ticks[-1]), 1)

    certified_risk = float(np.interp(acceptance["validation"], coverages, risks))
    return {
        "points": [f"{to_svg_x(x)},{to_svg_y(y)}" for x, y in zip(coverages, risks, strict=True)],
        "coverage_ticks": {f"{tick:.0%}": to_svg_x(tick) for tick in _COVERAGE_TICKS},
        "risk_ticks": {f"{100 * tick:g}%": to_svg_y(tick) for tick in risk_ticks},
        "limit_y": to_svg_y(acceptance["max_error_rate"]),
        "certified_x": to_svg_x(acceptance["validation"]),
        "certified_y": to_svg_y(certified_risk),
    }
