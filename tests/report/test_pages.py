"""HTML pages in real browsers."""

import base64
import io
import itertools
import json
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pandas as pd
import pypdf
import pytest
from support import make_correlated_data, run_cli, simulate_outcomes
from websockets.sync.client import connect

import collinea as cl

pytestmark = pytest.mark.slow

HOSTILE = {"area": "</script><img src=x onerror=alert(1)>", "ground": "<b>g</b>", "upper": "$x$", "garage": "%{x}&amp;"}
TIMEOUT_SECONDS = 600  # detects hangs only: software rendering is slow on a busy machine
WITHOUT_WEBGL = """{
    const usual = HTMLCanvasElement.prototype.getContext;
    HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
        return kind.includes("webgl") ? null : usual.call(this, kind, ...rest);
    };
}"""


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("there is no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    flags = [
        "--enable-unsafe-swiftshader",
        "--disable-gpu-compositing",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags, timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture
def visit(browser):
    """Yield a function that opens a page. On teardown, assert that no error, dialog or request occurred."""
    page, page_errors = browser.new_page(), []
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("console", lambda message: message.type == "error" and page_errors.append(message.text))
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("dialog", lambda dialog: (page_errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: (
            request.is_navigation_request()
            or request.url.startswith(("data:", "blob:"))
            or page_errors.append(request.url)
        ),
    )

    def visit(path, width=1200, in_3d=True):
        if not in_3d:  # software rendering of a 3D scene dominates the run time
            page.add_init_script(WITHOUT_WEBGL)
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield visit
    page.close()
    assert page_errors == []


CAMERA_AT_REST = """async plot => {
    const eye = () => Object.values(plot._fullLayout.scene._scene.getCamera().eye).map(v => v.toFixed(3)).join();
    for (let before; before !== eye(); ) {
        before = eye();
        await new Promise(done => setTimeout(() => requestAnimationFrame(done), 200));
    }
    return eye();
}"""


def get_camera(page, selector):
    return page.locator(selector).evaluate(CAMERA_AT_REST)


def rotate_camera(page, selector):
    page.locator(selector).scroll_into_view_if_needed()
    before, bounding_box = get_camera(page, selector), page.locator(selector).bounding_box()
    page.mouse.move(bounding_box["x"] + 200, bounding_box["y"] + 250)
    page.mouse.down()
    page.mouse.move(bounding_box["x"] + 300, bounding_box["y"] + 270, steps=4)
    get_camera(page, selector)  # the camera lags the mouse, and plotly saves its position on mouse release
    page.mouse.up()
    turned = get_camera(page, selector)
    assert turned != before
    return turned


def test_report_page_renders_and_preserves_camera(visit, diabetes, tmp_path):
    analysis = cl.analyze(diabetes, "target")
    analysis.save_html(tmp_path / "report.html")
    page, trough = visit(tmp_path / "report.html"), '[data-name="trough"]'
    assert page.locator(".lead").inner_text() == analysis.advice.headline
    drawn = page.locator('[data-name="errors"]').evaluate("plot => plot.data.at(-1).x")
    assert drawn == pytest.approx([outcome.rmse for outcome in analysis.comparison.values()], rel=1e-4)
    assert page.locator("figure").count() == page.locator("figcaption").count() >= 10
    turned = rotate_camera(page, trough)
    page.get_by_role("button", name="least squares").click()
    shown = page.locator(trough).evaluate("plot => plot.data.filter(trace => trace.visible)[1].x")
    assert shown == pytest.approx(analysis.trough.surfaces[1].resample_points[:, 0], rel=1e-4)
    assert "the fit of least squares" in page.locator("figcaption output").inner_text()
    assert get_camera(page, trough) == turned


def test_report_page_mobile_viewport_escapes_names(visit, houses, tmp_path):
    analysis = cl.analyze(houses.rename(HOSTILE), "price", resamples=30, repeats=2)
    analysis.save_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html", 390)
    assert page.locator("main img[src=x], main b").count() == 0
    for name in HOSTILE.values():
        assert name in page.locator("main").inner_text()
    assert {"<b>g</b>", "$x$", "%{x}&amp;"} <= set(
        page.locator('[data-name="correlation"] svg text').all_text_contents()
    )
    assert f"b1: {HOSTILE['area']}b2: <b>g</b>" in page.locator('[data-name="trough"] svg text').all_text_contents()
    assert "<img" not in analysis._repr_html_()


def test_explore_page_updates_plots_and_preserves_camera(visit, tmp_path):
    assert run_cli("explore", "--html", tmp_path / "scenes.html").exit_code == 0
    page = visit(tmp_path / "scenes.html")
    page.evaluate("void (photograph = async () => {})")  # snapshots are slow; the PDF test checks them
    turned = rotate_camera(page, "#objective")
    for r, label, position, remedy in (
        (0.999, "lasso", "6", cl.Lasso(0.1)),
        (0.9, "ridge", "3", cl.Ridge(0.018)),
        (0, "elastic net", "10", cl.ElasticNet(1, unit=1)),
    ):
        page.get_by_role("button", name=str(r), exact=True).click()
        page.get_by_role("button", name=label).click()
        page.locator("#weight").fill(position)
        trial = cl.simulate(r, remedies=[remedy])[remedy]
        shown = [
            page.locator(f"#{name}").inner_text()
            for name in ("spread", "distance", "across-rmse", "along-mean", "drops")
        ]
        assert shown == [
            *(f"{value:.2f}" for value in (trial.sd[0], trial.distance, trial.across.rmse, trial.along.mean)),
            "{} and {}".format(*trial.drops),
        ]
    page.get_by_role("button", name="New noise").click()
    assert page.locator("#objective").evaluate("plot => plot.data.at(-1).x[0]") == pytest.approx(
        trial.coef[1, 0], abs=1e-3
    )
    assert get_camera(page, "#objective") == turned


def test_explore_page_renders_on_mobile_and_in_pdf(visit, tmp_path):
    run_cli("explore", "--html", tmp_path / "scenes.html")
    page = visit(tmp_path / "scenes.html", 390)
    page.get_by_role("button", name="ridge").click()
    assert "penalty · (b1² + b2²)" in page.locator("#formula").inner_text()
    page.get_by_role("button", name="one component").click()
    assert not page.locator("#arbitrary").is_visible()
    page.get_by_role("button", name="0", exact=True).click()
    assert page.locator("#arbitrary").is_visible()
    line, answers = (
        np.array(
            page.locator("#objective").evaluate(
                f"plot => [...'xy'].map(axis => plot.data.find(own => own.name == '{name}')[axis])"
            )
        )
        for name in ("one component", "all draws")
    )
    along = line[:, -1] - line[:, 0]
    assert np.abs([along[1], -along[0]] @ answers).max() < 2e-3 * np.linalg.norm(along)
    page.locator("#planes").scroll_into_view_if_needed()
    controls = page.locator(".controls").bounding_box()
    assert (controls["y"], controls["height"] < 150) == (0, True)
    page.wait_for_selector("body[data-drawn]")
    pictures = [image.image for pdf_page in pypdf.PdfReader(io.BytesIO(page.pdf())).pages for image in pdf_page.images]
    assert [np.asarray(image.convert("L")).std() > 5 for image in pictures if image.width == 690] == [True, True]


def make_long_names(count):
    parts = itertools.product(
        ["price", "service", "range", "quality", "speed"], range(1990, 2020), ["average", "median"]
    )
    return [f"customer_satisfaction_{topic}_{year}_weighted_{kind}_score" for topic, year, kind in parts][:count]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Return a function that builds each report on first use."""
    folder = tmp_path_factory.mktemp("reports")

    def build_report(kind):
        if not (path := folder / f"{kind}.html").exists():
            rng = np.random.default_rng(1)
            x, y = make_correlated_data(
                rng, *{"gaussian": (900, 300), "logistic": (400, 12), "panel": (400, 8)}[kind], r=0.97
            )
            table = pd.DataFrame(x, columns=make_long_names(x.shape[1]))
            table["y"] = simulate_outcomes(rng, x, "binomial") if kind == "logistic" else y
            table.loc[::20, "y"] = np.nan
            options = {"absorb": [np.arange(400) // 8, 2000 + np.arange(400) % 8]} if kind == "panel" else {}
            remedies = ["ols", "ridge", "lasso", cl.Drop(table.columns[0]), cl.LeastSquares(lower=0)]
            cl.analyze(
                table,
                "y",
                remedies=remedies[: 3 if kind == "gaussian" else 5],
                resamples=10,
                cv=3,
                repeats=1,
                **options,
            ).save_html(path)
        return path

    return build_report


class Chromium:
    def __init__(self, visit, in_3d):
        self._visit = partial(visit, in_3d=in_3d)

    def open(self, path, width):
        self._page = self._visit(path, width)

    def evaluate(self, expression):
        return self._page.evaluate(expression)

    def pdf(self):
        return self._page.pdf(format="A4")


class Firefox:
    """Drives Firefox through WebDriver BiDi, since Playwright supports only its bundled build."""

    def __init__(self, socket):
        self._socket = socket
        self._send_command("session.new", capabilities={})
        self._tab = {"context": self._send_command("browsingContext.create", type="tab")["context"]}

    def _send_command(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answer = json.loads(self._socket.recv(timeout=TIMEOUT_SECONDS))
        assert answer["type"] == "success", answer
        return answer["result"]

    def open(self, path, width):
        self._send_command("browsingContext.setViewport", **self._tab, viewport={"width": width, "height": 900})
        self._send_command("browsingContext.navigate", **self._tab, url=path.as_uri(), wait="complete")
        self.evaluate("new Promise(done => setInterval(() => document.body.dataset.drawn && done(1), 50))")

    def evaluate(self, expression):
        asked = f"Promise.resolve({expression}).then(JSON.stringify)"
        return json.loads(
            self._send_command("script.evaluate", expression=asked, target=self._tab, awaitPromise=True)["result"][
                "value"
            ]
        )

    def pdf(self):
        return base64.b64decode(
            self._send_command("browsingContext.print", **self._tab, page={"width": 21, "height": 29.7})["data"]
        )


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if (executable := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        pytest.skip("there is no Firefox on the PATH")
    command = [
        executable,
        "--headless",
        "--remote-debugging-port",
        "0",
        "--profile",
        tmp_path_factory.mktemp("profile"),
    ]
    log = tmp_path_factory.mktemp("log") / "firefox.log"
    with log.open("w") as errors, subprocess.Popen(command, stdout=errors, stderr=errors) as process:
        try:
            while not (address := re.search(r"ws://\S+", log.read_text())):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.2)
            with connect(
                f"{address[0]}/session", max_size=None, proxy=None, open_timeout=TIMEOUT_SECONDS, ping_interval=None
            ) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


UNFOLD = """[...document.querySelectorAll("details:not([open]) > summary, .unfold")].map(each => each.click())
    && new Promise(done => setTimeout(done, 100, 1))"""
LOST = """[...document.querySelectorAll("td")].filter(cell => {
    const { left, right, width } = cell.getBoundingClientRect();
    return cell.textContent && (!width || left < 0 || right > innerWidth || cell.scrollWidth > cell.clientWidth + 1);
}).map(cell => cell.textContent)"""
LABELS = """[...document.querySelectorAll(".xaxislayer-above, .yaxislayer-above, .key, .switch")]
    .map(own => [...own.querySelectorAll("text, :scope > span, button")].map(each => each.textContent))"""
HOVERS = """[...document.querySelectorAll(".ytick text")].filter(each => each.textContent.includes("…"))
    .map(each => each.parentElement.querySelector("title")?.textContent ?? "")"""


@pytest.mark.parametrize("program", ["chromium", "firefox"])
@pytest.mark.parametrize("kind", ["gaussian", "logistic", "panel"])
def test_report_page_has_all_cells_and_unique_labels(request, reports, kind, program):
    browser = request.getfixturevalue("visit" if program == "chromium" else "firefox")
    browser = Chromium(browser, in_3d=kind == "gaussian") if program == "chromium" else browser
    for width in (390, 1280):
        browser.open(reports(kind), width)
        paper = browser.pdf() if width == 1280 else None
        browser.evaluate(UNFOLD)
        assert browser.evaluate(LOST) == []
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        labels = browser.evaluate(LABELS)
        assert len(labels) > 20
        assert [label_group for label_group in labels if len(set(label_group)) < len(label_group)] == []
        hovers = browser.evaluate(HOVERS)
        assert set(hovers) & set(make_long_names(300))
        assert all(name and "…" not in name for name in hovers)
    printed = "".join("".join(page.extract_text().split()) for page in pypdf.PdfReader(io.BytesIO(paper)).pages)
    printed = printed.replace("ﬁ", "fi").replace("ﬂ", "fl").replace("ﬀ", "ff").replace("ﬃ", "ffi")
    cells = browser.evaluate('[...document.querySelectorAll("td, li")].map(cell => cell.textContent)')
    assert [cell for cell in set(cells) if "".join(cell.split()) not in printed] == []
    assert (
        len(browser.evaluate('[...document.querySelectorAll("[data-verdict]")].map(() => 1)'))
        == {"gaussian": 300, "logistic": 12, "panel": 8}[kind]
    )


def test_report_page_long_table_collapses_sorts_and_filters(visit, reports):
    page = visit(reports("gaussian"), in_3d=False)
    assert "needs WebGL" in page.locator('[data-name="trough"]').inner_text()
    table = page.locator(".scroll:has([data-verdict])")
    rows = table.locator("tbody tr:visible")
    assert rows.count() == 25
    for sign in (-1, 1):
        table.get_by_role("columnheader", name="coefficient").click()
        every = [float(text) for text in table.locator("td:nth-child(2)").all_text_contents()]
        assert [float(text) for text in rows.locator("td:nth-child(2)").all_text_contents()] == sorted(every)[::sign][
            :25
        ]
    page.get_by_role("searchbox").first.fill("SPEED_201")
    assert rows.count() == 20
    page.get_by_role("searchbox").first.fill("")
    page.get_by_role("button", name="Show all 300 rows").first.click()
    assert rows.count() == 300
    dropped = page.locator("details", has_text="All 45 rows that were dropped")
    assert ", ".join(map(str, range(0, 900, 20))) in dropped.text_content()


def test_report_page_dark_mode_prints_in_light_theme(visit, reports):
    page = visit(reports("panel"))
    look = """() => [getComputedStyle(document.body).backgroundColor,
        document.querySelector(".plot").layout.paper_bgcolor]"""
    assert page.evaluate(look) == ["rgb(255, 255, 255)", "#ffffff"]
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"() => ({look})().join() == 'rgb(22, 25, 29),#16191d'")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(look) == ["rgb(255, 255, 255)", "#ffffff"]
    assert page.locator("h2", has_text="Absorbed effects").count() == page.locator("h2", has_text="Bounds").count() == 1
