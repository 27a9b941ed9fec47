"""The page in a real browser, over a made-up fleet."""

from contextlib import closing
from dataclasses import replace
from urllib.parse import quote

import pytest

from poll_pipeline.verdict import Frame, Stack
from poll_pipeline.web.source import JobPod
from tests.web.browser import chromium
from tests.web.made_up import MadeUpFleet, bad_night, history, hung_gang, incident, judged, serve

pytestmark = pytest.mark.slow


def markup(what):
    return (
        f"\"'></title></a><img class=injected src=x onerror=window.ran='{what}'><script>window.ran=1</script>"
    )


JOB = f"/jobs/research/{quote(markup('job'), safe='')}"
INCIDENT = "/incidents/research/incident-5"
GANG = "/jobs/research/jobset%2Fllama-70b"
# Whatever is wider than its box, or than the screen.
CUT_OFF = """[...document.querySelectorAll('body :not(svg *, option, select, input)')]
    .filter(e => e.clientWidth && e.scrollWidth > e.clientWidth + 7 || e.getBoundingClientRect().right > innerWidth)
    .map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as tab:
        yield tab


@pytest.fixture(scope="module")
def site():
    pods = hung_gang(
        name=markup("job"), prefix=markup("pod"), function=markup("frame"), phase=markup("phase")
    )
    fleet = MadeUpFleet([*pods, *bad_night().pods()], [incident(pods[2], series=history())])
    with closing(serve(fleet)) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/", "job pod frame"),
        (JOB, "job pod phase frame"),
        ("/incidents", "job frame"),
        (INCIDENT, "job pod phase frame"),
        ("/jobs/vision/sdxl-x7k2p", ""),
        (f"/jobs/research/x{quote(markup('path'), safe='')}", "path"),
    ],
    ids=["front", "job", "incidents", "incident", "sockets", "not found"],
)
def test_markup_in_names_stays_text_and_each_page_fits_a_phone(tab, site, path, names):
    tab.open(site + path, width=360)
    text = tab.run("document.body.textContent")
    assert [name for name in names.split() if markup(name) not in text] == []
    assert tab.run(
        "[window.ran, document.querySelectorAll('.injected').length, document.scripts.length]"
    ) == [None, 0, 2]
    assert tab.run("document.documentElement.scrollWidth") == 360
    assert tab.run(CUT_OFF) == []
    tab.refresh()
    loaded = tab.run("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {
        url.partition("/static/")[0] for url in loaded if "/static/" in url or not url.startswith(site)
    } == {site}
    assert [one for one in tab.complaints if "404 (Not Found)" not in str(one)] == []


def test_links_lead_to_a_job_and_a_rank_whatever_their_names(tab, site):
    tab.open(f"{site}/?q={quote(markup('pod'))}")
    assert tab.run("document.querySelector('input').value") == markup("pod")
    tab.run("document.querySelector('.name a').click()")
    assert tab.until("document.querySelector('.grid .culprit')?.textContent") == "19 culprit"
    tab.run("document.querySelector('.grid a').click()")
    tab.until("document.querySelector('.grid [aria-current] i')?.textContent == '0'")


def test_the_policy_stops_a_script_that_got_into_the_page(tab, site):
    tab.open(site)
    tab.run("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert tab.run("window.ran") is None
    assert "Content Security Policy" in str(tab.complaints)


def test_it_follows_the_systems_light_or_dark(tab, site):
    def red_of_the_background(scheme):
        tab.open(site, scheme=scheme)
        return tab.run("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")

    assert red_of_the_background("dark") < 50 < 200 < red_of_the_background("light")


@pytest.fixture
def changing():
    """A fleet that a test may change, and its address."""
    fleet = bad_night()
    with closing(serve(fleet)) as server:
        yield fleet, f"http://127.0.0.1:{server.port}"


def select_text(tab, selector, words):
    tab.run(f"""{{
        const node = document.querySelector({selector!r}).firstChild, start = node.data.indexOf({words!r});
        getSelection().setBaseAndExtent(node, start, node, start + {len(words)});
    }}""")
    assert tab.run("getSelection().toString()") == words


def test_the_focus_and_a_selection_stay_with_their_job_when_the_rows_change_places(tab, changing):
    fleet, site = changing
    tab.open(site)
    row = "[id='job:vision/Job/finetune-sdxl']"
    tab.run(f"document.querySelector({row + ' a'!r}).focus()")
    select_text(tab, f"{row} .clamp", "the peer closed its socket")
    wedge = fleet.listed[4]
    longer = replace(wedge.verdict, summary=wedge.verdict.summary.replace("41 min", "101 min"))
    fleet.listed[4] = wedge._replace(verdict=longer, gpus=64)
    fleet.listed.append(JobPod(judged("ml/new", "stalled"), "Job/new", 512))
    fleet.trouble = "A notice appears above it all."
    tab.refresh()
    assert "101 min" in tab.run("document.querySelectorAll('#jobs tbody tr')[1].innerText")
    assert tab.run("getSelection().toString()") == "the peer closed its socket"
    tab.press("Enter")
    tab.until("location.pathname.endsWith('finetune-sdxl')")


def test_the_focus_does_not_pass_to_another_job_when_its_own_has_gone(tab, changing):
    fleet, site = changing
    tab.open(site)
    tab.run("document.querySelector('.name a').focus()")
    del fleet.listed[:4]
    tab.refresh()
    assert tab.run("document.activeElement.tagName") == "BODY"


def test_stacks_stay_open_or_shut_and_the_scroll_stays_when_another_comes_first(tab, changing):
    fleet, site = changing
    tab.open(site + GANG, width=360, height=500)
    tab.run("document.querySelector('summary').click(); document.querySelector('#pods').scrollIntoView()")
    place = "Math.abs(document.querySelector('#pods').getBoundingClientRect().top)"
    before, culprit = tab.run(place), fleet.listed[2].verdict
    stacks = Stack(wait="lock", frames=(Frame("new", "a.py", 1),)), *culprit.gang.stacks
    fleet.listed[2] = fleet.listed[2]._replace(
        verdict=replace(culprit, gang=replace(culprit.gang, stacks=stacks))
    )
    tab.refresh()
    assert tab.run("[...document.querySelectorAll('details')].map(one => one.open)") == [True, False, True]
    assert abs(tab.run(place) - before) <= 1


def test_an_arrow_key_in_a_filter_applies_it_in_place_and_an_open_menu_outlasts_a_refresh(tab, changing):
    fleet, site = changing
    tab.open(site)
    tab.run("window.same = true; document.querySelector('select').focus()")
    tab.press("ArrowDown")
    tab.press("ArrowDown")
    tab.until("document.querySelector('#size').innerText.includes('in speech')")
    assert tab.run("[window.same, document.activeElement.value, location.search]") == [
        True,
        "speech",
        "?namespace=speech",
    ]
    tab.press("Enter")
    tab.until("document.querySelector('select').matches(':open')")
    fleet.listed.append(JobPod(judged("audio/new"), "Job/new"))
    tab.refresh()
    assert tab.run("document.querySelector('select').matches(':open')")
    tab.press("Enter")
    tab.run("document.activeElement.blur()")
    tab.refresh()
    assert tab.run("[document.querySelector('select').value, document.querySelector('select').length]") == [
        "speech",
        5,
    ]


def test_the_keyboard_copies_a_command_and_crosses_2048_ranks_in_one_stop(tab, changing):
    fleet, site = changing
    fleet.listed = hung_gang(256, culprit=190)
    tab.open(site + GANG)
    tab.run("document.querySelector('h1 a').focus()")
    tab.press("Tab")
    tab.press("Enter")
    assert tab.run("document.activeElement.innerText") == "Copied"
    for key in ("Tab", "Tab", "Tab", "ArrowRight"):
        tab.press(key)
    tab.refresh()
    assert tab.run("document.activeElement.title") == "llama-70b-191, ranks 1528-1535: stalled"
    tab.press("ArrowDown")
    assert tab.run("parseInt(document.activeElement.id.split('-')[2])") > 200
    tab.press("Tab")
    assert tab.run("document.activeElement.tagName") == "SUMMARY"

    tab.open(site)
    tab.run("document.querySelector('input').focus()")
    tab.press("Paste", commands=["paste"])
    assert tab.run("document.activeElement.value") == "poll-pipeline explain -n research llama-70b-190"


def test_it_refreshes_itself_keeps_what_is_typed_with_its_caret_and_says_when_it_cannot(tab):
    fleet = bad_night()
    with closing(serve(fleet)) as server:
        tab.open(f"http://127.0.0.1:{server.port}/")
        tab.run("document.querySelector('input').focus()")
        tab.type("lla")
        tab.press("ArrowLeft")
        fleet.listed = hung_gang()
        tab.until("document.querySelector('h1').innerText == '1 job is stuck'")
        tab.type("am")
        assert tab.run("[document.activeElement.value, document.title]") == [
            "llama",
            "(1) Jobs · poll-pipeline",
        ]
    tab.until("document.getElementById('stale').checkVisibility()")
