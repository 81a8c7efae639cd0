"""The page as a browser shows it."""

import re

import pytest

from orchestrator import compare
from tests.support.browser import browser, find_chromium
from tests.support.stories import Story, eventful

pytestmark = [pytest.mark.skipif(not find_chromium(), reason="needs Chromium"), pytest.mark.xdist_group("browser")]

HOSTILE = """</pre></style><script>document.title='run'</script><img src="x.png" onerror='alert(1)'> &amp;"""
OVERLAPPING_LABELS = """(() => {
    const labels = [...document.querySelectorAll('.name, .axis span, .grid span')].filter(one => one.textContent);
    const boxes = labels.map(one => [one.textContent, one.getBoundingClientRect()]).filter(([_, box]) => box.width);
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    return boxes.flatMap(([a, box], at) => boxes.slice(at + 1).filter(([_, b]) => meet(box, b)).map(([b]) => [a, b]));
})()"""


@pytest.fixture(scope="module")
def tab():
    with browser() as tab:
        yield tab


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    return {nodes: eventful(nodes, HOSTILE).run.report().save(folder / f"{nodes}.html") for nodes in (2, 64)}


def luminance(colour):
    red, green, blue = (((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_outcome_comes_first_then_everything_else(tab, pages):
    tab.open(pages[2])
    text = tab.evaluate("document.body.innerText")
    wanted = ["parts-7", "failed", "user-exception", "straggler", "rank-stalled", "$8.96", "65%", "Timeline", "hung"]
    places = [text.index(word) for word in (*wanted, "loss", "GPU", "CPU", "Memory", "Network", "Where the time went")]
    assert places == sorted(places)


def test_log_text_stays_text_and_nothing_is_loaded(tab, pages):
    tab.open(pages[2])
    assert tab.evaluate("[...document.querySelectorAll('pre')].at(-1).textContent").endswith(HOSTILE)
    assert tab.evaluate("[document.title, document.querySelectorAll('script, img').length]") == ["parts-7: failed", 0]
    assert [sent["request"]["url"] for sent in tab.events("Network.requestWillBeSent")] == [pages[2].as_uri()]
    assert tab.events("Log.entryAdded") == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_in_both_schemes(tab, pages, scheme):
    tab.open(pages[2], scheme)
    card = luminance(tab.evaluate("getComputedStyle(document.querySelector('.card')).backgroundColor"))
    assert (card > 0.5) == (scheme == "light")
    for selector in ("h1", ".quiet", ".state", ".bad .heading", ".warn .heading", ".name", ".axis span"):
        text = luminance(tab.evaluate(f"getComputedStyle(document.querySelector('{selector}')).color"))
        assert (max(text, card) + 0.05) / (min(text, card) + 0.05) >= 4.5, selector


@pytest.mark.parametrize(("nodes", "width"), [(2, 1160), (64, 1160), (64, 400)])
def test_it_stays_readable(tab, pages, nodes, width):
    tab.open(pages[nodes], width=width)
    heights = tab.evaluate("[...document.querySelector('.rows > div').children].map(row => row.offsetHeight)")
    assert len(heights) == nodes and min(heights) >= 4 and sum(heights) < 500
    assert f"algo-{nodes * 2 // 3 + 1}" in tab.evaluate("document.querySelector('.rows').innerText").split()
    assert tab.evaluate(OVERLAPPING_LABELS) == []
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert pages[nodes].stat().st_size < 1e6


@pytest.mark.parametrize("values", [[], [0], [5, 5], [-1e299, 1e299], [1e-320, 0], [1e9, 1e9 + 1], ["inf"]])
def test_any_curve_can_be_drawn(tab, tmp_path, values):
    story = Story(metrics={"<loss>": r"=(\S+)"})
    for value in values:
        story.print(0, f"={value}")
    story.end(0, "stopped", stop_reason="user")
    tab.open(story.run.report().save(tmp_path / "page.html"))
    assert tab.evaluate("document.querySelector('figcaption strong').textContent") == "<loss>"
    assert tab.events("Log.entryAdded") == []


def compared(count):
    """Run N's loss falls to 1/N, but the second diverges."""
    runs = []
    for number in range(1, count + 1):
        story = Story(metrics={"loss": "loss=([0-9.e+-]+)"})
        story.description.request["HyperParameters"] = {"lr": HOSTILE if number == 1 else str(number)}
        story.run.jobs.run_name = f"lr-{number}"
        for step in range(1, 51):
            story.print(step * number, f"[rank 0] loss={10.0**step if number == 2 else 1 / number + 1 / step}")
        story.end(5000, "completed")
        runs.append(story.run)
    return compare(*runs, by="loss")


@pytest.mark.parametrize("width", [1160, 420])
def test_a_comparison_draws_each_runs_curve_in_its_rows_colour_and_a_diverged_one_flattens_none(tab, tmp_path, width):
    tab.open(compared(9).save(tmp_path / "compared.html"), width=width)
    curves = tab.evaluate("""Object.fromEntries([...document.querySelectorAll('polyline')].map(
        line => [line.textContent, [getComputedStyle(line).stroke, line.getBBox().height, line.getBBox().width]]))""")
    rows = tab.evaluate("""[...document.querySelectorAll('tr:has(td)')].map(row => [
        row.cells[0].innerText, row.cells[2].innerText, getComputedStyle(row.querySelector('i') || row).color])""")
    assert [row[0] for row in rows] == [f"lr-{number}" for number in (9, 8, 7, 6, 5, 4, 3, 1, 2)]
    assert [curves[name][0] for name, _, _ in rows[:6]] == [colour for _, _, colour in rows[:6]]
    assert len(curves) == 9 and len({colour for _, _, colour in rows[:6]}) == 6
    assert all(height > 30 and across == 100 for _, height, across in curves.values())
    assert rows[7][1].startswith("</pre></style><script>") and tab.evaluate("document.title") == "9 runs compared"
    assert tab.evaluate(OVERLAPPING_LABELS) == [] and len(tab.events("Network.requestWillBeSent")) == 1
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_in_a_notebook_a_report_is_framed_and_a_status_is_only_text(tab, tmp_path):
    report = eventful(2, HOSTILE).run.report()
    (tmp_path / "cell.html").write_text(f"<title>mine</title>{report._repr_html_()}{report.status._repr_html_()}")
    tab.open(tmp_path / "cell.html")
    assert tab.evaluate("document.querySelector('iframe').srcdoc") == report.html()
    assert tab.evaluate("[document.title, document.querySelectorAll('script, img, style').length]") == ["mine", 0]
    assert "parts-7" in tab.evaluate("document.body.innerText")
