"""The page, in a real browser."""

import re
import shutil

import pytest

import tilec

webdriver = pytest.importorskip("selenium.webdriver")

ATTACK = (
    "</script><script>window.broken = 1</script><img src=x onerror='window.broken = 1'><!--<script> $data"
)
HELPERS = f"""\
fn swish(x):  # {ATTACK}
    return x / (1 + exp(-x))
"""
LAYER = f'''\
from helpers import swish

kernel layer(a: bf16[M, K], b: bf16[K, N], out c: bf16[M, N], inout totals: f32[N], more: i32 = 0):
    """{ATTACK}"""
    require K > 0, "{ATTACK}"
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = swish(acc)
    if more > 0:
        grid n in tiles(N):
            totals[n] += 1
'''


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A name cannot hold a slash, so the path's closing tag spans two folders."""
    folder = tmp_path_factory.mktemp("page") / "é<" / "script><script>window.broken = 1<" / 'script>"'
    folder.mkdir(parents=True)
    (folder / "helpers.tile").write_text(HELPERS)
    (folder / "layer.tile").write_text(LAYER, encoding="utf-16", newline="\r\n")
    explanation = tilec.load(folder / "layer.tile").layer.explain(target="sm_90a")
    path = tmp_path_factory.mktemp("alone") / "page.html"
    path.write_text(explanation.to_html(), encoding="utf-8")
    return explanation, path


@pytest.fixture(scope="module")
def browser():
    binary = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not binary or not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    # Containers have no sandbox to offer, and little shared memory.
    for switch in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "disable-component-update"):
        options.add_argument(f"--{switch}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:  # its path spares a download
        yield chrome


@pytest.fixture
def page(browser, written):
    resize(browser, 1400)
    browser.get(written[1].as_uri())
    yield browser
    assert browser.get_log("browser") == []  # no error, and nothing that the page's policy had to stop


def resize(browser, width):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def one(page, selector):
    return page.find_element("css selector", selector)


def texts(page, selector):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def line_with(page, pane, pattern):
    number = next(i for i, text in enumerate(texts(page, f"#{pane} .line"), 1) if re.search(pattern, text))
    return one(page, f"#{pane}-{number}")


def test_the_users_text_stays_text(page, written):
    assert page.execute_script("return [window.broken, document.scripts.length, document.images.length]") == [
        None,
        2,
        0,
    ]
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert texts(page, "#doc") == [ATTACK]
    assert texts(page, "#source .line") == LAYER.splitlines()
    assert any(ATTACK in line for line in texts(page, "#ir .line"))
    assert texts(page, "#ptx .line") == written[0].ptx.splitlines()
    assert all("</script><script>" in name for name in texts(page, "#file option"))


def test_the_panes_are_linked_in_every_direction(page):
    product = LAYER.splitlines()[8]
    one(page, "#source-9").click()
    assert any("sm.mma" in line for line in texts(page, "#ir .match"))
    assert not any("ex2" in line for line in texts(page, "#ptx .match"))
    assert texts(page, "#schedule .product.match") == ["a@b"]

    line_with(page, "ptx", r"ex2\.").click()  # in the imported file, whose name PTX cannot spell
    assert texts(page, "#source .match") == [HELPERS.splitlines()[1]]
    assert any("exp2" in line for line in texts(page, "#ir .match"))

    one(page, "#pass option").click()
    line_with(page, "ir", r"tile\.dot").click()
    assert texts(page, "#source .match") == [product]
    marked, every = ("".join(texts(page, f"#ptx {kind}")).count("mma_async") for kind in (".match", ".line"))
    assert marked == every > 0

    next(
        link for link in page.find_elements("css selector", "#decisions .place") if link.text == "line 10"
    ).click()
    assert texts(page, "#source .match") == [LAYER.splitlines()[9]]


def test_the_keyboard_reaches_lines_passes_and_steps(page):
    keys = webdriver.Keys
    one(page, "#source .lines").send_keys(keys.HOME, keys.ARROW_DOWN * 8)
    assert texts(page, "#source .match") == [LAYER.splitlines()[8]]
    ptx, chosen = one(page, "#ptx .lines"), one(page, "#pass").get_property("selectedIndex")
    before = ptx.get_attribute("aria-activedescendant")
    ptx.send_keys("n", "[")
    assert "match" in one(page, "#" + (after := ptx.get_attribute("aria-activedescendant"))).get_attribute(
        "class"
    )
    assert after != before and one(page, "#pass").get_property("selectedIndex") == chosen - 1
    one(page, "#schedule .load").send_keys(keys.ARROW_RIGHT)
    assert one(page, "#schedule > .note").text.startswith("load b by TMA")


def test_the_drawings_follow_the_facts(page, written):
    launch = written[0].launches[0]
    whole, boxes = one(page, ".memory").rect, page.find_elements("css selector", ".memory .item")
    for buffer, box in zip(launch.buffers, boxes, strict=True):
        assert box.rect["height"] == pytest.approx(
            whole["height"] * buffer.bytes / launch.shared_bytes, abs=5
        )
    assert [title.split(":")[0] for title in texts(page, ".role h3")] == ["producer", "consumer"]
    assert texts(page, "#roofline text.chosen") == ["1370 FLOP/B"]  # 2 × 4096³ for 3 × 2 × 4096² bytes
    one(page, "#launches button:last-child").click()
    assert "not launched" in one(page, "#decisions").text and texts(page, "#roofline circle") == []


def test_it_fits_a_phone_and_has_a_dark_theme(page):
    resize(page, 360)
    assert page.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")
    light = one(page, "body").value_of_css_property("background-color")
    one(page, "#theme").click()
    assert one(page, "body").value_of_css_property("background-color") != light
