import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.support.experiments import run_toy
from tests.support.parties import fssl, wait_until
from tests.support.runs import run_here

MARKUP = "=<img src=x onerror=alert(1)>|$\\frac$"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    images = np.random.default_rng(0).integers(256, size=(300, 16, 16, 3), dtype=np.uint8)
    np.savez(folder / "data.npz", x=images, y=np.resize(["1", MARKUP], 300))
    run_toy(folder / "run", data=folder / "data.npz", attack__target=MARKUP)
    return Path(fssl("report", folder / "run").strip())


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_users_text_stays_text(page):
    assert "<img src=x" not in page.read_text() and "&lt;img src=x" in page.read_text()
    assert {"key": "attack.target", "value": f"'{MARKUP}"} in rows(page.with_name("settings.csv"))
    assert "=\\<img src=x onerror=alert(1)\\>\\|" in page.with_name("settings.md").read_text()
    verdicts = rows(page.with_name("verdicts.csv"))
    assert len(verdicts) == 8 and {row["role"] for row in verdicts if row["client"] == "client-5"} == {"malicious"}
    assert all(float(row["score"]) <= 8 for row in verdicts)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_renders_with_no_network_and_no_error(page):
    problems, requests = [], []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=BROWSER).new_context(offline=True).new_page()
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda problem: problems.append(problem))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        assert tab.locator(".map .malicious").count() == 1 and MARKUP in tab.inner_text("body")
    assert not problems and requests == [page.as_uri()]


def test_a_servers_folder_gets_a_report_without_roles(parties, tmp_path):
    server = parties.server(defense="krum")
    for puppet in parties.joined(server, "a", "b", "c"):
        puppet.answer()
    wait_until(server.folder.records)
    page = Path(fssl("report", server.folder.path).strip())
    first = rows(page.with_name("verdicts.csv"))[0]
    assert (first["role"], first["verdict"]) == ("", "accepted")
    assert "(malicious)" not in page.read_text()
    assert "no run folder" in fssl("report", page.parent, code=4)


def test_a_report_is_private_and_marks_rounds_that_nothing_inspected(tmp_path):
    run_here(tmp_path / "run", 1)
    (tmp_path / "out").mkdir(0o755)
    page = Path(fssl("report", tmp_path / "run", "--out", tmp_path / "out").strip())
    assert rows(page.with_name("verdicts.csv"))[0]["verdict"] == "uninspected"
    assert '<td class="uninspected"' in page.read_text()
    assert not any(path.stat().st_mode & 0o077 for path in page.parent.iterdir())
