"""The report as one HTML page. It has no script and loads nothing, and its policy forbids both."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from importlib.resources import files
from itertools import pairwise

from orchestrator.backends.base import FINAL_STATES
from orchestrator.contract.state.node import Attempt
from orchestrator.contract.verdict import Verdict
from orchestrator.runs.report import units
from orchestrator.runs.report.charts import MOST_LINES, TimeAxis, heat_chart, line_chart, timeline_chart
from orchestrator.runs.report.markup import Html, element
from orchestrator.runs.report.model import Report
from orchestrator.runs.report.series import Series
from orchestrator.runs.report.timeline import ACTIVITIES, Span

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_LOGS = 8
_MOST_SETBACKS = 3


def render(report: Report) -> str:
    status, axis = report.status, TimeAxis(report.start, report.end)
    style = Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = element("head", _HEAD, element("title", f"{status.name}: {status.state}"), element("style", style))
    sections = (
        _outcome(report),
        _section("Timeline", _timeline(report, axis)),
        _section("Metrics", _metrics(report, axis)),
        _section("Use of the nodes", _usage(report, axis)),
        _section("Where the time went", _account(report)),
        _section("Last lines of the log", _logs(report)),
    )
    return "<!DOCTYPE html>\n" + element("html", head, element("body", element("main", *sections)), lang="en") + "\n"


def _section(title: str, content: Sequence[Html]) -> Html | None:
    return element("section", element("h2", title), content) if content else None


def _outcome(report: Report) -> Html:
    status, description = report.status, report.status.description
    nodes = len(report.timeline)
    facts = [
        status.on,
        f"{nodes} × {description.instance}" if description.instance else f"{nodes} node{'s' * (nodes != 1)}",
        "spot" if description.request.get("EnableManagedSpotTraining") else None,
        f"started {datetime.fromtimestamp(report.start, timezone.utc):%Y-%m-%d %H:%M} UTC",
        {"user": "stopped on request", None: None}.get(status.stop_reason, f"reached {status.stop_reason}"),
        status.phase and f"now {status.phase.lower()}",
    ]
    setbacks = [_setback(*attempts, report.start) for attempts in pairwise(status.history)]
    if len(setbacks) > _MOST_SETBACKS:
        heading = element("span.heading", f"Restarted {len(setbacks)} times")
        setbacks = [element("details.card.warn", element("summary", heading), setbacks)]
    return element(
        "header",
        element("h1", status.name, " ", element(f"span.state.{status.state}", status.state)),
        element("p.quiet", " · ".join(filter(None, facts))),
        _verdict("Verdict", status.verdict, "bad", unfolded=True) if status.verdict else None,
        (_verdict("Now" if one is status.notice else "Warning", one, "warn") for one in status.warnings),
        setbacks,
        (element("p.card.warn", note) for note in status.notes),
        element("div.tiles", _tiles(report)),
    )


def _verdict(heading: str, verdict: Verdict, tone: str, unfolded: bool = False) -> Html:
    detail = [element("pre", "\n".join(verdict.evidence))] if verdict.evidence else []
    advice = (element("code", part) if index % 2 else part for index, part in enumerate(verdict.advice.split("`")))
    detail += [element("p", element("strong", "Fix: "), advice)] if verdict.advice else []
    headline = (element("span.heading", heading), " ", element("code", verdict.cause), " ", verdict.summary)
    if not detail:
        return element(f"div.card.{tone}", *headline)
    folded = {"open": ""} if unfolded else {}
    return element(f"details.card.{tone}", element("summary", *headline), detail, **folded)


def _setback(attempt: Attempt, following: Attempt, start: float) -> Html:
    source = {None: "the beginning", ".": "the checkpoint folder"}.get(following.checkpoint, following.checkpoint)
    heading = f"Restarted at {units.duration(following.started - start)}"
    heading += f" from {source}" if following.trained_from is not None or following.resumed_from else ""
    heading += ", which the script did not read" if following.loaded is False else ""
    return _verdict(heading, attempt.verdict or Verdict("interrupted", "The platform restarted the job."), "warn")


def _tiles(report: Report) -> Iterable[Html]:
    account, attempts = report.account, report.status.attempts

    def tile(name: str, value: str, note: str) -> Html:
        return element("div", element("span.quiet", name), element("strong", value), element("span.quiet", note))

    def cost(worth: str) -> str:
        dollars = account.dollars_of(worth)
        return f", {units.dollars(dollars)}" if dollars else ""

    so_far = "" if report.status.state in FINAL_STATES else " so far"
    yield tile(f"Time{so_far}", units.duration(account.seconds), f"{attempts} attempt{'s' * (attempts != 1)}")
    for worth in ("useful", "overhead", "lost"):
        share, seconds = account.share_of(worth), account.seconds_of(worth)
        yield tile(worth.capitalize(), units.percent(share), units.duration(seconds) + cost(worth))
    if account.dollars is not None:
        note = "at most, on spot" if account.is_upper_bound else "at list price"
        yield tile(f"Cost{so_far}", units.dollars(account.dollars), note)
    if account.spot_savings is not None:
        saved = account.spot_dollars_saved
        note = "against on-demand" if saved is None else f"{units.dollars(saved)} saved"
        yield tile("Spot savings", units.percent(account.spot_savings), note)


def _timeline(report: Report, axis: TimeAxis) -> list[Html]:
    legend = element("p.legend", (_key(entry.activity) for entry in report.account.entries))
    return [element("div.card", timeline_chart(axis, report.timeline, report.checkpoints, report.culprits), legend)]


def _key(activity: str) -> Html:
    return element("span.key", element(f"i.{activity}"), activity, title=ACTIVITIES[activity].meaning)


def _metrics(report: Report, axis: TimeAxis) -> list[Html]:
    figures = []
    for name, series in report.metrics.items():
        if series.points:
            note = f"last {units.number(series.last)}, low {units.number(series.low)}, high {units.number(series.high)}"
            chart = line_chart(axis, {name: series}, units.number, _trouble(report), from_zero=False)
            figures.append(_figure(name, note, chart))
        else:
            figures.append(_figure(name, "no line gave it a finite value"))
    return [element("div.figures", figures)] if figures else []


def _usage(report: Report, axis: TimeAxis) -> list[Html]:
    figures, few = [], len(report.nodes) <= MOST_LINES
    for key, (name, show) in units.USAGE_UNITS.items():
        curves = {node: record.usage.get(key, Series()) for node, record in report.nodes.items()}
        if known := [series for series in curves.values() if series.points]:
            mean, peak = sum(one.mean for one in known) / len(known), max(one.high for one in known)
            if few:
                chart = line_chart(axis, curves, show, _trouble(report), from_zero=True)
            else:
                chart = heat_chart(axis, curves, show, report.culprits)
            figures.append(_figure(name, f"per node: mean {show(mean)}, peak {show(peak)}", chart))
    if not figures:
        return []
    keys = (element("span.key", element(f"i.c{index}"), node) for index, node in enumerate(report.nodes))
    by_node = element("details.card", element("summary", "Each node in numbers"), _usage_table(report))
    return [element("p.legend", keys if few else None), element("div.figures", figures), by_node]


def _usage_table(report: Report) -> Html:
    columns = {
        key: unit for key, unit in units.USAGE_UNITS.items() if any(key in n.usage for n in report.nodes.values())
    }
    rows = []
    for node, record in report.nodes.items():
        curves = ((record.usage.get(key, Series()), show) for key, (_, show) in columns.items())
        cells = [f"{show(series.mean)} ({show(series.high)})" if series.points else "" for series, show in curves]
        rows.append([node, *cells, "" if record.collectives is None else f"{record.collectives:,}"])
    return _table(["Node", *(f"{name}, mean (peak)" for name, _ in columns.values()), "Collectives"], rows)


def _account(report: Report) -> list[Html]:
    account, rows = report.account, []
    for entry in sorted(account.entries, key=lambda entry: ("useful", "lost", "overhead").index(entry.worth)):
        share = entry.seconds / account.seconds
        meaning = element("span.quiet", f"{entry.worth}: {ACTIVITIES[entry.activity].meaning}")
        bar = element("div.share", element(f"i.{entry.activity}", style=f"width:{100 * share:.1f}%"))
        cost = [] if entry.dollars is None else [units.dollars(entry.dollars)]
        what = element("div.what", _key(entry.activity), meaning)
        rows.append([what, bar, units.duration(entry.seconds), units.percent(share), *cost])
    cost = [] if account.dollars is None else [units.dollars(account.dollars)]
    rows.append(["in all", "", units.duration(account.seconds), "100%", *cost])
    return [element("div.card.account", _table(["Activity", "", "Time", "Share", *["Cost"][: len(cost)]], rows))]


def _logs(report: Report) -> list[Html]:
    nodes = sorted(
        (node for node in report.nodes if report.nodes[node].last_lines), key=lambda n: n not in report.culprits
    )
    texts = {node: "\n".join(line.text for line in report.nodes[node].last_lines) for node in nodes[:_MOST_LOGS]}
    logs = [element("details.card", element("summary", node), element("pre", text)) for node, text in texts.items()]
    return logs and [
        *logs,
        element("p.quiet", "For all of it: ", element("code", f"orchestrator logs {report.status.name}")),
    ]


def _trouble(report: Report) -> list[Span]:
    return [span for span in next(iter(report.timeline.values())) if span.activity in ("hung", "restarting")]


def _figure(name: str, note: str, chart: Html | None = None) -> Html:
    return element("figure.card", element("figcaption", element("strong", name), element("span.quiet", note)), chart)


def _table(header: list[str], rows: Sequence[Sequence[str]]) -> Html:
    body = (element("tr", (element("td", cell) for cell in row)) for row in rows)
    return element("div.wide", element("table", element("tr", (element("th", title) for title in header)), body))
