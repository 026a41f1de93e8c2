"""Uses a report's page in Chromium, with the network off."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")

_ALL_IN_SIGHT_DRAWN = """() => !isDrawing && [...document.querySelectorAll(".chart")].every((chart) => {
    const { top, bottom } = chart.getBoundingClientRect();
    return bottom <= 0 || top >= innerHeight || chart.ariaBusy === "false";
})"""
_PLACE = """(chart, [x, y]) => {
    const { xaxis, yaxis } = chart._fullLayout, { left, top } = chart.getBoundingClientRect();
    return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)];
}"""


class OpenPage:
    """Each action returns once the charts in sight have been drawn."""

    def __init__(self, browser):
        self.browser = browser

    def settle(self):
        while not self.browser.evaluate(_ALL_IN_SIGHT_DRAWN):
            self.browser.wait_for_timeout(10)
        self.browser.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def show(self, title):
        caption = self.browser.get_by_text(title, exact=True).and_(self.browser.locator("figcaption"))
        chart = caption.locator("..").locator(".chart")
        chart.evaluate("(chart) => chart.scrollIntoView({ block: 'center' })")
        self.settle()
        return chart

    def choose(self, control, value):
        field = self.browser.locator(f"#controls [name={control}]")
        act = {"bands": field.set_checked, "smoothing": field.fill}.get(control, field.select_option)
        act(value)
        self.settle()

    def traces(self, title):
        return self.show(title).evaluate("(chart) => chart.data")

    def axis(self, title, name):
        return self.show(title).evaluate(
            f"({{ _fullLayout: {{ {name}axis: {{ type, range }} }} }}) => ({{ type, range }})"
        )

    def hover(self, title, x, y):
        chart = self.show(title)
        self.browser.mouse.move(*chart.evaluate(_PLACE, [x, y]), steps=2)
        # Plotly answers the mouse on a timer. A longer one in the page fires after it, however busy the machine.
        self.browser.evaluate("() => new Promise((done) => setTimeout(done, 200))")
        return chart.locator(".hovertext").text_content()

    def zoom(self, title):
        """To the middle half."""
        area, mouse = self.show(title).locator(".nsewdrag").first.bounding_box(), self.browser.mouse
        mouse.move(area["x"] + area["width"] / 4, area["y"] + area["height"] / 4)
        mouse.down()
        mouse.move(area["x"] + area["width"] * 3 / 4, area["y"] + area["height"] * 3 / 4, steps=2)
        mouse.up()
        self.settle()

    def double_click(self, title):
        """Plotly pairs clicks by the clock, and would count a drag just before as the first of them.

        So the page's clock is set a minute ahead, and stands still for the two clicks.
        """
        chart = self.show(title)
        later = self.browser.evaluate("() => Date.now() / 1000 + 60")
        self.browser.clock.set_fixed_time(later)
        chart.dblclick(position={"x": 300, "y": 100}, delay=20)
        self.browser.clock.set_system_time(later)
        self.settle()

    def table(self, name):
        """The rows of the table that is in view, each as a dict by heading."""
        cells = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
        header, *rows = self.browser.locator(f".table.{name}:visible tr").evaluate_all(cells)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def answer(self):
        return self.browser.locator(".answer").inner_text()

    def saved(self, button):
        with self.browser.expect_download() as download:
            button.click()
        return download.value.path().read_bytes()

    def saved_chart(self, title, kind):
        return self.saved(self.show(title).locator("..").get_by_role("button", name=kind))


@contextmanager
def open_page(path, width=1280, height=900, theme="light"):
    """It fails if the page asks for anything, or has an error."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium, faults = playwright.chromium.launch(executable_path=CHROMIUM), []
        browser = chromium.new_page(
            offline=True, viewport={"width": width, "height": height}, color_scheme=theme
        )
        address = Path(path).absolute().as_uri()
        browser.on("pageerror", lambda error: faults.append(error.stack))
        browser.on("console", lambda message: message.type == "error" and faults.append(message.text))
        browser.on(
            "request", lambda one: one.url.startswith((address, "blob:", "data:")) or faults.append(one.url)
        )
        browser.goto(address)
        yield OpenPage(browser)
        chromium.close()
    assert faults == []
