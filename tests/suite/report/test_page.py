"""The HTML page, in headless Chromium."""

import shutil
from dataclasses import replace

import pytest

from sandbox import faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Results, Suite, gate
from sandbox.suite._report import page as report_page
from sandbox.suite._report.report import Report

playwright = pytest.importorskip("playwright.sync_api")

SCRIPT = "</noscript></script><script>document.title = 'ran'</script><img src=x onerror=alert(1)>"
ODD_ID = 'b" onfocus="alert(1)'
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def agent(case, box):
    """Scripted. In trial 1 its lookup comes back empty, except in the last case."""
    tools = {"search": lambda q: SCRIPT, "lookup": lambda: [42]}
    tools = box.wrap(tools, labels={"lookup": {"tier": "fallback"}})
    if box.trial == 1 and case.id != "steady":
        box.inject("lookup", faults.empty([]))
    tools["search"](case.input)
    return Reply(f"It is {tools['lookup']()}", cost=0.5)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    chain = Chain(
        Checkpoint("searched", checks.succeeded("search")),
        Checkpoint("answer", checks.answer_has(42)),
    )
    cases = [Case(id, SCRIPT, chain, category=SCRIPT) for id in ("a", ODD_ID, "steady")]
    suite = Suite("<i>odd</i>", agent, cases, meta={"model": SCRIPT})
    results = suite.run(3)
    baseline = replace(results, trials=[replace(t, outcome="correct") for t in results.trials])
    sweeps = [suite.sweep([faults.empty()], ids=["a"]), suite.sweep_budget(ids=["a"])]
    runs = {"new": results, "old": baseline, "none": Results([])}
    path = tmp_path_factory.mktemp("report") / "report.html"
    report = Report(runs, sweeps, gate(results, baseline), baseline)
    path.write_text(report_page.render(report), encoding="utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(viewport={"width": 1280, "height": 800})


@pytest.fixture
def page(tab, url):
    """Freshly loaded. It must raise no error, open no dialog and ask for nothing but itself."""
    events = []
    listeners = {
        "console": lambda message: events.append(message.text),
        "pageerror": lambda error: events.append(error),
        "dialog": lambda dialog: (events.append("dialog"), dialog.dismiss()),
        "request": lambda request: request.url.startswith(url) or events.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    tab.goto(url)
    yield tab
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert events == []


def opened(page):
    return page.locator(".trace:visible:has(header)")


def expect_open(page, label):
    playwright.expect(page.locator(".trace:focus")).to_have_attribute("aria-label", label)


def focused(page):
    return page.locator(":focus").get_attribute("aria-label")


def test_the_page_shows_the_figures_the_grid_and_the_changes(page):
    figures = page.locator(".cards b").all_inner_texts()
    assert figures == ["77.8%", "33.3%", "100.0%", "2", "0.889", "4.50"]
    assert (page.locator("#cases .cell").count(), page.locator("#cases .failed").count()) == (9, 2)
    assert "a 3/3 → 2/3" in page.locator("#gate").inner_text()
    assert page.locator("#categories .total b").all_inner_texts() == ["77.8%", "100.0%", "0.0%"]
    assert opened(page).count() == 0


def test_one_click_opens_a_failed_trace_with_its_fault_and_checkpoints_in_place(page):
    page.locator("#cases .failed").first.click()
    first, second = opened(page).locator("li").all_inner_texts()
    assert "searched" in first
    assert "fault: empty" in second
    assert "tier: fallback" in second
    assert opened(page).locator(".unmet b").all_inner_texts() == ["answer"]
    page.get_by_role("link", name="Close").click()
    assert opened(page).count() == 0

    page.locator("#gate a").first.click()
    expect_open(page, "a, trial 1")


def test_a_script_in_a_tool_result_stays_text(page):
    page.locator("#cases .cell").nth(3).click()
    assert opened(page).locator("li pre").first.inner_text() == SCRIPT
    assert page.title() == "<i>odd</i> · tool-sandbox"
    assert page.locator("script").count() == 1
    assert page.locator("img, h1 i, [onfocus]").count() == 0


def test_a_sweeps_cell_opens_the_line_that_reproduces_it(page):
    assert page.locator(".sweep .cell").all_inner_texts() == [
        "confidently wrong",
        "confidently wrong",
        "3 chars",
    ]
    page.locator(".sweep .failed").nth(1).click()
    assert 'box.inject("lookup", faults.empty(' in opened(page).inner_text()


def test_the_keyboard_reaches_every_trace(page):
    press = page.keyboard.press
    page.locator("#failing").focus()
    for key in "Tab", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowRight":
        press(key)
    assert focused(page) == f"{ODD_ID}, trial 2: correct"
    press("Enter")
    expect_open(page, f"{ODD_ID}, trial 2")
    for key, label in ("p", f"{ODD_ID}, trial 1"), ("p", "a, trial 1"), ("n", f"{ODD_ID}, trial 1"):
        press(key)
        expect_open(page, label)
    press("Escape")
    assert (opened(page).count(), focused(page)) == (0, f"{ODD_ID}, trial 1: confidently wrong")
    press("Tab")
    assert page.locator(":focus").inner_text() == "confidently wrong"


def test_the_filter_hides_the_cases_that_always_pass(page):
    page.get_by_label("Failing only").check()
    assert page.locator("#cases th[scope=row]:visible").all_inner_texts() == ["a", ODD_ID]


def test_the_page_follows_the_color_scheme_and_fits_a_phone(page):
    colors = set()
    for scheme in "dark", "light":
        page.emulate_media(color_scheme=scheme)
        colors.add(page.locator("body").evaluate("e => getComputedStyle(e).backgroundColor"))
    assert len(colors) == 2
    page.set_viewport_size({"width": 380, "height": 700})
    width = page.locator("html").evaluate("e => e.scrollWidth")
    page.set_viewport_size({"width": 1280, "height": 800})
    assert width <= 380


def test_traces_open_where_scripts_are_blocked(browser, url):
    page = browser.new_page(java_script_enabled=False)
    page.goto(url)
    page.locator("#cases .failed").first.click()
    assert "fault: empty" in opened(page).inner_text()
