"""The three kinds of panel that the dashboard is made of. Widths are in Grafana's 24 columns."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | table.Panel | timeseries.Panel
_Kind = TypeVar("_Kind", stat.Panel, table.Panel, timeseries.Panel)


def number(
    title: str, meaning: str, query: str, *, red_from: float | None = None, unit: str = "none"
) -> Panel:
    """An instant query, so that a source that has gone shows no data in place of its last value."""
    steps = [Threshold(color="text"), *([Threshold(red_from, "red")] if red_from else [])]
    return (
        _described(stat.Panel(), title, meaning, width=4, height=4)
        .with_target(_query(query).instant())
        .unit(unit)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(
    title: str,
    meaning: str,
    query_by_legend: Mapping[str, str],
    *,
    unit: str = "none",
    stacked: bool = False,
) -> Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = (
        _described(timeseries.Panel(), title, meaning)
        .unit(unit)
        .min(0)
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(40)
    for letter, (name, query) in zip(ascii_uppercase, query_by_legend.items(), strict=False):
        panel.with_target(_query(query, letter).range().legend_format(name))
    return panel


def rows(title: str, meaning: str, query: str, value: str | None, *, unit: str = "none") -> Panel:
    """A row for each series. `value` heads the column of their values, which None leaves out."""
    columns = {"excludeByName": {"Time": True, "Value": not value}, "renameByName": {"Value": value or ""}}
    return (
        _described(table.Panel(), title, meaning)
        .with_target(_query(query).instant().format(PromQueryFormat.TABLE))
        .with_transformation(DataTransformerConfig(id_val="organize", options=columns))
        .override_by_name(value or "Value", [DynamicConfigValue("unit", unit)])
        .sort_by([common.TableSortByFieldState().display_name(value or "node").desc(bool(value))])
    )


def _described(panel: _Kind, title: str, meaning: str, width: int = 8, height: int = 8) -> _Kind:
    return panel.title(title).description(meaning).datasource(SOURCE).span(width).height(height)


def _query(query: str, letter: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(query)
