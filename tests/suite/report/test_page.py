"""The HTML page, in headless Chromium."""

import shutil
from dataclasses import replace

import pytest

from sandbox import Step, Trace, faults
from sandbox.scoring import Chain, Checkpoint, Message, checks
from sandbox.suite import Case, Reply, Results, Suite, Trial, gate
from sandbox.suite._report import page as report_page
from sandbox.suite._report.report import Report
from sandbox.worlds import ObjectWorld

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
    tools["close"] = lambda: box.world.state["tickets"][7].update(status=SCRIPT)
    tools = box.wrap(tools, labels={"lookup": {"tier": "fallback"}})
    if box.trial == 1 and case.id != "steady":
        box.inject("lookup", faults.empty([]))
    tools["search"](case.input)
    answer = f"It is {tools['lookup']()}"
    if case.id == "steady":
        tools["close"]()
    messages = [
        Message("user", SCRIPT, 0),
        Message("assistant", "One moment.", 1, ("look_up", "lookup")),
        Message("assistant", answer, len(box.trace)),
    ]
    return Reply(answer, cost=0.5, messages=messages)


def tickets():
    return ObjectWorld(lambda: {"tickets": {7: {"status": "open", "owner": "desk"}}})


def saved(report, folder):
    (path := folder / "report.html").write_text(report_page.render(report), encoding="utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def suite():
    chain = Chain(
        Checkpoint("searched", checks.succeeded("search")),
        Checkpoint("answer", checks.answer_has(42)),
    )
    cases = [Case(id, SCRIPT, chain, category=SCRIPT, tags=[id]) for id in ("a", ODD_ID)]
    cases.append(Case("steady", SCRIPT, chain, category="easy", tags=["a"]))
    return Suite("<i>odd</i>", agent, cases, world=tickets, meta={"model": SCRIPT})


@pytest.fixture(scope="module")
def url(suite, tmp_path_factory):
    results = suite.run(3)
    passing = {trial.case: trial for trial in results.trials if trial.passed}
    trials = [replace(passing[trial.case], trial=trial.trial) for trial in results.trials]
    baseline = replace(results, trials=trials)
    sweeps = [suite.sweep([faults.empty()], ids=["a"]), suite.sweep_budget(ids=["a"])]
    report = Report({"new": results}, sweeps, gate(results, baseline, max_drop=0.2), baseline)
    return saved(report, tmp_path_factory.mktemp("report"))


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
    return page.locator(".trace:visible .side").first


def expect_open(page, label):
    playwright.expect(page.locator(".trace:focus")).to_have_attribute("aria-label", label)


def focused(page):
    return page.locator(":focus").get_attribute("aria-label")


def test_the_page_shows_the_figures_the_grid_and_the_changes(page):
    figures = page.locator(".cards b").all_inner_texts()
    assert figures == ["77.8%", "33.3%", "100.0%", "2", "0.889", "4.50"]
    assert (page.locator("#cases .cell").count(), page.locator("#cases .failed").count()) == (9, 2)
    assert "a 3/3 → 2/3" in page.locator("#gate").inner_text()
    assert page.locator("#categories .total b").all_inner_texts() == ["77.8%", "100.0%"]
    rates = page.locator("#checkpoints tbody tr").all_inner_texts()
    assert [row.split() for row in rates] == [
        ["answer", "77.8%", "100.0%"],
        ["searched", "100.0%", "100.0%"],
    ]
    assert opened(page).count() == 0


def test_one_click_opens_a_failed_trace_with_its_fault_and_checkpoints_in_place(page):
    page.locator("#cases .failed").first.click()
    opened(page).wait_for()
    first, second = opened(page).locator(".step").all_inner_texts()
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
    assert opened(page).locator(".step pre").first.inner_text() == SCRIPT
    assert page.title() == "<i>odd</i> · tool-sandbox"
    assert page.locator("script").count() == 1
    assert page.locator("img, h1 i, [onfocus]").count() == 0


def test_a_sweeps_cell_opens_the_line_that_reproduces_it(page):
    assert page.locator(".sweep .cell").all_inner_texts() == [
        "wrong",
        "wrong",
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
    assert (opened(page).count(), focused(page)) == (0, f"{ODD_ID}, trial 1: wrong")
    press("Tab")
    assert page.locator(":focus").inner_text() == "wrong"


def test_the_tab_stop_follows_keys_that_come_before_the_page_has_caught_up(page):
    page.get_by_label("steady, trial 2: correct").click()
    playwright.expect(page.locator("[aria-current]")).to_have_count(1)
    # In one task, so that no hashchange comes between them.
    page.evaluate(
        "keys => keys.forEach(key => document.body.dispatchEvent("
        "new KeyboardEvent('keydown', {key, bubbles: true})))",
        ["p", "Escape"],
    )
    assert focused(page) == f"{ODD_ID}, trial 1: wrong"
    page.keyboard.press("Tab")
    assert page.locator(":focus").inner_text() == "wrong"


def sides(page):
    """Each open trace's heading, and the first line of what is marked in it."""
    playwright.expect(page.locator(".trace:target .differs")).to_have_count(2)
    return [
        (side.locator("h2 small").inner_text(), side.locator(".differs p").first.inner_text())
        for side in page.locator(".trace:target .side").all()
    ]


def test_a_regressed_case_opens_beside_the_baselines_pass_with_the_difference_marked(page):
    page.locator("#gate a").first.click()
    assert sides(page) == [
        ("trial 1", "lookup() fault: empty empty tier: fallback"),
        ("baseline, trial 0", "lookup() tier: fallback"),
    ]
    left, right = (side.bounding_box() for side in page.locator(".trace:target .side").all())
    assert (left["y"], left["x"] + left["width"]) == pytest.approx((right["y"], right["x"]))
    page.keyboard.press("Escape")
    page.locator("#gate a").first.click()
    assert len(sides(page)) == 2


def test_a_failed_cell_of_a_sweep_opens_beside_the_run_with_no_fault(page):
    page.locator(".sweep .failed").nth(1).click()
    assert sides(page)[1] == ("with no fault", "lookup() tier: fallback")


def test_with_no_baseline_the_nearest_pass_of_the_run_is_shown(tab, tmp_path):
    def trial(number, outcome, *tools):
        return Trial("a", number, outcome, trace=Trace(map(Step, tools)), reply=Reply(outcome))

    trials = [trial(0, "correct", "z"), trial(1, "correct", "x", "y"), trial(2, "wrong", "x")]
    tab.goto(saved(Report({"run": Results(trials)}), tmp_path))
    tab.locator(".failed").click()
    playwright.expect(tab.locator(".differs")).to_have_text(["Answerwrong", "y()\nNone"])


def test_several_agents_stand_side_by_side(tab, suite, tmp_path):
    runs = {"shaky": suite.run(2, ids=["a"]), "lucky": suite.run(1), "none": Results([])}
    tab.goto(saved(Report(runs), tmp_path))
    assert tab.locator("#cases thead th").all_inner_texts()[1:4] == list(runs)
    assert tab.locator("#cases td.n").all_inner_texts()[:6] == ["1/2", "1/1", "", "", "1/1", ""]
    assert tab.locator("#categories .total b").all_inner_texts() == ["50.0%", "100.0%", "0.0%"]
    tab.get_by_label("steady, lucky, trial 0: correct").click()
    expect_open(tab, "steady, lucky, trial 0")


def test_a_trace_holds_the_conversation_and_the_worlds_changes(page):
    page.get_by_label("steady, trial 0: correct").click()
    opened(page).wait_for()
    story = opened(page).locator(".message > b, .step code b").all_inner_texts()
    assert story == ["user", "search", "assistant", "lookup", "close", "assistant"]
    assert opened(page).locator(".message .tag").inner_text().startswith("asked for look_up,")
    assert opened(page).locator(".change pre").inner_text() == f"status: 'open' → {SCRIPT!r}"


@pytest.mark.parametrize(
    ("choices", "cases", "trials"),
    [
        ({"Outcome": "wrong"}, ["a", ODD_ID], 2),
        ({"Category": "easy"}, ["steady"], 3),
        ({"Tag": "a"}, ["a", "steady"], 6),
        ({"Tool": "close"}, ["steady"], 3),
        ({"Tag": "a", "Outcome": "wrong"}, ["a"], 1),
        ({"Tool": "close", "Outcome": "wrong"}, [], 0),
    ],
)
def test_filters_narrow_the_cases(page, choices, cases, trials):
    for facet, choice in choices.items():
        page.get_by_label(facet, exact=True).select_option(label=choice)
    assert page.locator("#cases th[scope=row]:visible").all_inner_texts() == cases
    assert page.locator("output").inner_text() == f"{trials} of 9 trials"
    for facet in choices:
        page.get_by_label(facet, exact=True).select_option(index=0)
    assert page.locator("#cases th[scope=row]:visible").count() == 3


def test_failing_only_hides_the_cases_that_always_pass(page):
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
