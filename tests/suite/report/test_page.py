"""The HTML page, in headless Chromium."""

import re
import shutil
from dataclasses import replace

import pytest

from sandbox import Step, Trace, faults
from sandbox.scoring import Chain, Checkpoint, Message, checks
from sandbox.suite import Case, Cell, Reply, Results, Suite, Sweep, Trial
from sandbox.worlds import ObjectWorld
from tests.cli.command import as_json, sandbox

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


def saved(folder, *options, against=None, **files):
    """The page that `sandbox report` makes of these results and sweeps."""
    for name, each in files.items():
        each.save(folder / f"{name}.jsonl")
    if against is not None:
        against.save(folder / "old" / "old.jsonl")
        options = *options, "--baseline", folder / "old" / "old.jsonl"
    paths = [folder / f"{name}.jsonl" for name in files]
    sandbox("report", *paths, *options, "--out", folder / "report.html")
    return (folder / "report.html").as_uri()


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
    sweeps = {"faults": suite.sweep([faults.empty()], ids="a"), "size": suite.sweep_budget(ids="a")}
    folder = tmp_path_factory.mktemp("report")
    return saved(folder, "--max-drop", 0.2, against=baseline, new=results, **sweeps)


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
        "request": lambda request: (
            request.url.endswith("/report.html") or events.append(request.url)
        ),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto("about:blank")
    tab.goto(url)
    yield tab
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert events == []


def opened(page):
    return page.locator(".trace:visible .side").first


def expect_open(page, label):
    playwright.expect(page.locator(".trace:focus")).to_have_attribute("aria-label", label)


def rows(page, title):
    found = page.get_by_role("region", name=title).locator("tr").all_inner_texts()
    return [" ".join(row.split()) for row in found]


def focused(page):
    return page.locator(":focus").get_attribute("aria-label")


def test_the_page_shows_the_figures_the_grid_and_the_changes(page):
    figures = page.locator(".cards b").all_inner_texts()
    assert figures == ["77.8%", "33.3%", "100.0%", "2", "0.889", "4.5"]
    assert (page.locator("#cases .cell").count(), page.locator("#cases .failed").count()) == (9, 2)
    assert "a 3/3 → 2/3" in page.locator("#gate").inner_text()
    assert rows(page, "Pass rate by category")[-1].startswith("All 77.8% 7/9 ")
    assert rows(page, "by checkpoint")[1:] == ["answer 77.8% 100.0%", "searched 100.0% 100.0%"]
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
    assert 'box.inject("lookup", faults.empty(' in page.locator(".inject:visible").inner_text()


def test_two_cells_of_one_step_and_fault_each_open_their_own_lines(tab, tmp_path):
    def cell(outcome, inject, **more):
        return Cell("a", 0, "pay", 1, "faults.timeout()", outcome, inject, spent("a"), **more)

    cells = cell("gave up after a write", "one"), cell("recovered", "one\ntwo", after="error()")
    tab.goto(saved(tmp_path, deep=Sweep("s", {"a": spent("a")}, cells)))
    assert "1 gave up after a write, 1 recovered" in tab.locator(".sweep .heading").inner_text()
    assert tab.locator(".sweep .failed").all_inner_texts() == ["gave up after a write"]
    for link, each in zip(tab.locator(".sweep .cell").all(), cells, strict=True):
        link.click()
        playwright.expect(tab.locator(".inject pre:visible")).to_have_text(each.inject)
        tab.keyboard.press("Escape")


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
    tab.goto(saved(tmp_path, run=Results(trials)))
    tab.locator(".failed").click()
    playwright.expect(tab.locator(".differs")).to_have_text(["Answerwrong", "y()\nNone"])


def test_several_agents_stand_side_by_side(tab, suite, tmp_path):
    runs = {"shaky": suite.run(2, ids=["a"]), "lucky": suite.run(1), "none": Results([])}
    tab.goto(saved(tmp_path, **runs))
    assert tab.locator("#cases thead th").all_inner_texts()[1:4] == list(runs)
    assert tab.locator("#cases td.n").all_inner_texts()[:6] == ["1/2", "1/1", "", "", "1/1", ""]
    assert re.findall(r"[\d.]+\.\d%", rows(tab, "by category")[-1]) == ["50.0%", "100.0%", "0.0%"]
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
    ("choices", "cases", "trials", "swept"),
    [
        ({"Outcome": "wrong"}, ["a", ODD_ID], 2, 3),
        ({"Category": "easy"}, ["steady"], 3, 0),
        ({"Category": SCRIPT[:57] + "..."}, ["a", ODD_ID], 6, 3),
        ({"Tag": "a"}, ["a", "steady"], 6, 3),
        ({"Tool": "close"}, ["steady"], 3, 0),
        ({"Tag": ODD_ID, "Outcome": "wrong"}, [ODD_ID], 1, 0),
        ({"Tool": "close", "Outcome": "wrong"}, [], 0, 0),
    ],
)
def test_filters_narrow_the_cases_and_the_sweeps_and_the_link_holds_them(
    page, choices, cases, trials, swept
):
    for facet, choice in choices.items():
        page.get_by_label(facet, exact=True).select_option(label=choice)
    for _ in range(2):
        assert page.locator("#cases th[scope=row]:visible").all_inner_texts() == cases
        assert page.locator(".sweep .cell:visible").count() == swept
        assert page.locator("output").inner_text() == f"{trials + swept} of 12 trials"
        assert set(choices.values()) < set(page.locator("option:checked").all_inner_texts())
        page.reload()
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


def test_a_link_names_its_case_and_trial_and_keeps_the_filters(page, suite, tmp_path):
    page.get_by_label("Failing only").check()
    page.get_by_label(f"{ODD_ID}, trial 1: wrong").click()
    link = "#" + page.url.partition("#")[2]
    page.goto(saved(tmp_path, fewer=suite.run(2, ids=[ODD_ID, "steady"])) + link)
    expect_open(page, f"{ODD_ID}, trial 1")
    assert page.get_by_label("Failing only").is_checked()
    page.goto("about:blank")
    page.goto(saved(tmp_path, fewer=suite.run(1)) + link)
    assert (opened(page).count(), page.locator("#lost").is_visible()) == (0, True)


def test_escape_from_a_hidden_case_leaves_the_focus_in_the_grid(page):
    page.get_by_label("Category", exact=True).select_option(label="easy")
    page.locator("#gate a").first.click()
    page.keyboard.press("Escape")
    assert focused(page) == "steady, trial 0: correct"
    page.locator("#failing").focus()
    page.keyboard.press("Tab")
    assert focused(page) == "steady, trial 0: correct"


@pytest.mark.parametrize("width", [360, 1280])
def test_a_cause_narrows_the_page_to_its_trials(page, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.get_by_role("link", name="2 answer").press("Enter")
    playwright.expect(page.locator("#cases .cell:not(.out)")).to_have_count(2)
    page.keyboard.press("n")
    assert "cause: answer" in opened(page).inner_text()


@pytest.mark.parametrize("width", [360, 1280])
def test_close_and_the_inject_line_stay_in_view_and_the_line_can_be_copied(page, width):
    page.set_viewport_size({"width": width, "height": 400})
    page.context.grant_permissions(["clipboard-read"])
    page.locator(".sweep .failed").nth(1).click()
    for top in 0, 9999:
        page.locator(".trace:visible").evaluate("(trace, top) => trace.scrollTo(0, top)", top)
        for part in ".close", ".inject pre", ".copy":
            playwright.expect(page.locator(f"{part}:visible")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Copy").click()
    line = page.evaluate("navigator.clipboard.readText()")
    assert line == 'box.inject("lookup", faults.empty([]), calls=[1])'


def spent(case, cost=1, seconds=1, outcome="correct", number=0, **fields):
    return Trial(case, number, outcome, reply=Reply("?", cost=cost), seconds=seconds, **fields)


def test_every_figure_beside_a_baseline_is_of_the_cases_that_the_gate_compares(tab, tmp_path):
    old = Results([spent("smoke"), spent("dear", 100, outcome="wrong")])
    new = Results([spent("smoke", 3), spent("new", 50, tags=("margin",))], selected=True)
    tab.goto(saved(tmp_path, against=old, new=new))
    usage = rows(tab, "Cost and time")
    assert {"cost mean 3 1", "cost total 3 1"} < set(usage)
    assert rows(tab, "by category")[-1].count("1/1") == 2
    assert "the 1 case that the gate compares" in tab.locator("#compared").inner_text()
    files = [tmp_path / "new.jsonl", "--baseline", tmp_path / "old" / "old.jsonl"]
    printed = [" ".join(line.split()) for line in sandbox("gate", *files).stdout.splitlines()]
    assert set(usage) < set(printed)
    assert tab.locator("#gate p").first.inner_text() in printed
    assert as_json("gate", *files)["comparison"]["overall"]["baseline"]["cost"]["total"] == 1


def test_a_slow_third_shows_in_the_mean_the_total_and_p99(tab, tmp_path):
    old, new = (Results([spent("a"), spent("b"), spent("c", seconds=s)]) for s in (1, 20))
    tab.goto(saved(tmp_path, against=old, new=new))
    slower = ["seconds mean 7.333 1", "seconds p99 20 1", "seconds total 22 3"]
    assert rows(tab, "Cost and time")[-3:] == slower


def test_every_case_that_fell_and_every_change_can_be_reached(tab, tmp_path):
    def fills(case, box):
        box.wrap({"fill": lambda: box.world.state["tickets"].update(enumerate("x" * 70))})["fill"]()

    def run(*outcomes):
        pairs = [(f"c{n}", *each) for n in range(14) for each in enumerate(outcomes)]
        return Results([spent(case, outcome=how, number=number) for case, number, how in pairs])

    tab.goto(saved(tmp_path, against=run("correct", "correct"), new=run("correct", "wrong")))
    assert tab.locator("#gate a:visible").count() == 14
    case = Case("a", "", Chain(rules=[checks.never("pay")]))
    tab.goto(saved(tmp_path, new=Suite("s", fills, [case], world=tickets).run()))
    tab.locator(".cell").click()
    assert opened(tab).locator(".change:visible").count() == 70


def test_a_failure_opens_beside_the_other_agent_whose_trace_can_be_chosen(tab, tmp_path):
    def trials(*outcomes):
        steps = [Trace(map(Step, tools)) for tools in ("xy", "xz", "z")]
        return [spent("a", outcome=o, number=n, trace=steps[n]) for n, o in enumerate(outcomes)]

    one, other = (
        Results(trials("wrong", "correct")),
        Results(trials("wrong", "abstained", "correct")),
    )
    tab.goto(saved(tmp_path, one=one, other=other))
    assert "confidently" not in tab.content()
    tab.get_by_label("a, one, trial 0: wrong").click()
    assert sides(tab) == [("one, trial 0", "x()"), ("other, trial 2", "z()")]
    tab.get_by_label("Beside").select_option(label="other, trial 1: abstained")
    assert sides(tab) == [("one, trial 0", "y()"), ("other, trial 1", "z()")]


def test_a_sweep_and_a_file_named_baseline_are_labelled_truly(tab, suite, tmp_path):
    other = Suite(suite.name, agent, suite.cases, world=tickets, meta={"model": "other"})
    files = {"baseline": suite.run(1), "theirs": other.sweep([faults.empty()], ids="a")}
    tab.goto(saved(tmp_path, against=suite.run(2), **files))
    assert rows(tab, "Cost and time")[:2] == [
        f"cost and time {tmp_path / 'baseline.jsonl'} baseline",
        "trials 3 6",
    ]
    heading = " ".join(tab.locator(".sweep .heading").inner_text().split())
    assert heading.startswith("Fault sweep: theirs model other")


@pytest.mark.parametrize("width", [360, 1280])
def test_the_history_chart_works_by_mouse_and_by_keyboard(tab, tmp_path, width):
    for run in range(40):
        outcome = "correct" if run < 30 else "wrong"
        trials = [spent(SCRIPT, run, outcome=outcome, number=n) for n in range(5)]
        Results(trials, suite="s").save(tmp_path / f"{run:02}.jsonl")
    sandbox("history", tmp_path, "--html", tmp_path / "history.html")
    tab.set_viewport_size({"width": width, "height": 640})
    tab.goto((tmp_path / "history.html").as_uri())
    assert tab.locator("html").evaluate("e => e.scrollWidth") <= width
    playwright.expect(tab.locator(".point").last).to_be_in_viewport()
    tab.keyboard.press("Tab")
    tab.keyboard.press("ArrowRight")
    assert tab.locator("output").inner_text().startswith("01.jsonl · 100.0% (")
    tab.keyboard.press("Enter")
    assert tab.locator("tr:target th").inner_text() == "01.jsonl"
    tab.locator(".point.failed").hover()
    assert f"cost 150 · fell: {SCRIPT}" in tab.locator("output").inner_text()
    tab.locator(".point.failed").click()
    playwright.expect(tab.locator("tr:target th")).to_be_in_viewport()
    assert rows(tab, "Cases that fell")[1] == f"{SCRIPT} 30.jsonl 150/150 0/50"


def test_on_a_real_models_runs_the_page_agrees_with_the_command_line(tab, tmp_path, monkeypatch):
    pytest.importorskip("openai")
    from examples.support.suite import suite_for

    for name in "BASE_URL", "MODEL", "API_KEY":
        monkeypatch.delenv(f"OPENAI_{name}", raising=False)
    chosen = ["mugs", "refund-101", "replace-101"]
    old, new = suite_for().run(3, mode="replay"), suite_for().run(2, mode="replay", ids=chosen)
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.goto(saved(tmp_path, against=old, new=new))
    files = [tmp_path / "new.jsonl", "--baseline", tmp_path / "old" / "old.jsonl"]
    printed = {" ".join(line.split()) for line in sandbox("gate", *files).stdout.splitlines()}
    assert {*rows(tab, "Cost and time"), *rows(tab, "Failures")[1:]} < printed
    same = [trial for trial in old.trials if trial.case in chosen]
    assert f"steps total {sum(len(t.trace) for t in new.trials)} " in str(printed)
    assert f" {sum(t.passed for t in same)}/9 " in rows(tab, "by category")[-1]
    assert tab.locator("#causes a").all_inner_texts() == [
        f"{count} {cause}" for cause, count in new.summary().causes.items()
    ]
    beside = tab.get_by_role("region", name="by category").locator("td").last
    beside.evaluate("cell => scrollBy(0, cell.getBoundingClientRect().top - 100)")
    playwright.expect(beside).to_be_in_viewport(ratio=1)
