"""One session of the real app in Chromium. Each test continues from the previous test's state."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pydicom import Dataset, uid

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms

CHROMIUM = shutil.which("chromium")
TIMEOUT_MS = 180_000  # Reached only on failure.
EVENT_URL_PATTERN = "**/queue/join*"
MARKUP = "<img src=x class=injected> ${7*7} {{x}}"
# A plug-in head that blocks the first training, after a network has been saved.
GATED_HEAD = """
import time
from pathlib import Path
from sklearn.naive_bayes import GaussianNB

class Gated(GaussianNB):
    def fit(self, X, y):
        if not (gate := Path(__file__).with_name("gate")).exists():
            gate.touch()
            time.sleep(3600)
        return super().fit(X, y)
"""
FIND_WRAPPED_WORDS_JS = """() => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/[A-Za-z]+/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const lines = new Set([...range.getClientRects()].map(box => box.top));
            if (lines.size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def app(tmp_path_factory, workspace):
    home, temp_directory, outside = map(tmp_path_factory.mktemp, ("home", "temporary", "outside"))
    shutil.copytree(workspace, home, dirs_exist_ok=True)
    shutil.copytree(home / "north", home / "runs/phantoms")  # Skips generating the demo data.
    shutil.copytree(home / "xrays", home / "listed")
    (home / "labels.csv").write_text((home / "labels.csv").read_text().replace("xrays", "listed"))
    (home / "xrays/diffuse").rename(home / "xrays" / MARKUP)
    write_phantoms(home / "few", per_class=2, size=96)  # Too few for the audit's slow checks.
    (home / "few/clear/0-empty.png").touch()
    (home / "runs/plain/report.html").write_text("The report of plain")
    (outside / "private.txt").write_text("private")
    (plug_in := outside / "plug_in-1.dist-info").mkdir()
    (plug_in / "METADATA").write_text("Name: plug-in\nVersion: 1\n")
    (plug_in / "entry_points.txt").write_text("[xrayfuse.heads]\ngated = gated:Gated")
    (outside / "gated.py").write_text(GATED_HEAD)
    environment = {
        "TMPDIR": str(temp_directory),
        "PYTHONPATH": os.pathsep.join([str(outside), str(Path(xrayfuse.__file__).parents[1])]),
        "OMP_NUM_THREADS": "1",  # The browser, the app and a job share the cores.
        "GRADIO_ALLOWED_PATHS": str(outside),
    }
    with (log := outside / "log").open("w") as file:
        command = [sys.executable, Path(__file__).with_name("forking_app.py"), "app"]
        process = subprocess.Popen(command, cwd=home, env=os.environ | environment, stderr=file)
    try:
        while not (address := re.search(r"Open (http\S+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        paths = {"home": home, "temporary": temp_directory, "outside": outside, "log": log}
        yield SimpleNamespace(process=process, address=address[1], requests=[], **paths)
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def page(app):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("request", lambda request: app.requests.append(request.url))
        page.goto(app.address)
        yield page
        browser.close()


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_field(page, label):
    return page.get_by_label(label, exact=True).filter(visible=True)


def click_button(page, name):
    get_button(page, name).click()


def open_screen(page, screen):
    expect(page.locator(".region:has(button, .problem)").first).to_be_attached()  # It has loaded.
    page.get_by_role("tab", name=screen).click()


def select_option(page, label, name):
    get_field(page, label).click()
    page.get_by_role("option", name=name).first.click()
    get_field(page, label).blur()


def open_data(page, path):
    expect(get_button(page, "Open")).to_be_visible()
    get_field(page, "Folder or table").fill(path)
    click_button(page, "Open")


def download_file(page, name):
    with page.expect_download() as download_info:
        page.get_by_role("link", name=f"Download {name}").click()
    return download_info.value.path()


def expect_visible(page, text):
    expect(page.get_by_text(text).filter(visible=True).first).to_be_visible()


@contextmanager
def stall_server(page):
    """Delay the page's event requests until the context exits."""
    pending_requests, is_stalled = [], True
    page.route(
        EVENT_URL_PATTERN,
        lambda route: pending_requests.append(route) if is_stalled else route.continue_(),
    )
    with page.expect_request(EVENT_URL_PATTERN):
        yield
    is_stalled = False
    for route in pending_requests:
        route.continue_()


def test_data_outside_allowed_directories_is_rejected(page):
    open_data(page, f"../{MARKUP}")
    expect(page.get_by_role("alert")).to_contain_text(f"../{MARKUP} leads outside the folders")


def test_demo_data_selects_demo_recipe(page):
    click_button(page, "Use the demo data")
    expect_visible(page, "18 images in 3 classes")
    expect(page.get_by_role("alert")).to_have_count(0)
    open_screen(page, "Train")
    expect_visible(page, "lbp, hog, cnn, svm")
    open_screen(page, "Data")


def test_changing_data_options_closes_data_set(page):
    next_button = get_button(page, "Next: build a model")
    expect(next_button).to_be_visible()
    select_option(page, "Folder or table", "labels.csv")
    expect(next_button).to_have_count(0)
    click_button(page, "Open")
    expect_visible(page, "60 images without labels")
    expect(page.get_by_role("alert")).to_contain_text("“Label columns”")
    expect(next_button).to_have_count(0)

    select_option(page, "Label columns", "dx")  # The error has opened its panel.
    click_button(page, "Open")
    expect_visible(page, "60 images in 3 classes")
    select_option(page, "Positive class", "diffuse")
    expect(next_button).to_have_count(0)
    select_option(page, "Rows to keep", "ward=a")
    expect_visible(page, "(3 options set)")
    click_button(page, "Open")
    expect_visible(page, "30 images in 2 classes")


def test_unreadable_first_image_is_skipped_in_preview(page):
    page.get_by_text("Choose columns, rows and classes").click()
    expect(get_field(page, "Positive class")).to_have_count(0)
    open_data(page, "few")
    expect_visible(page, "7 images in 3 classes")
    expect(page.locator(".class img")).to_have_count(6)
    expect(page.get_by_role("alert")).to_contain_text(["Use “Classes”", "“Skip unreadable files”"])
    expect(get_field(page, "Positive class")).to_be_visible()
    get_field(page, "Skip unreadable files").check()
    click_button(page, "Open")
    expect(page.get_by_role("alert")).to_have_count(1)
    click_button(page, "Next: build a model")
    expect_visible(page, "train few --skip_unreadable --config default --out")
    expect_visible(page, "synthetic-clear-000.png")


def test_audit_survives_reload_and_is_downloadable(page):
    open_screen(page, "Data")
    click_button(page, "Audit the data")
    expect_visible(page, "The audit is running")
    page.reload()
    click_button(page, "Open")
    expect_visible(page.get_by_title("Audit").content_frame, "0-empty.png")
    page.reload()
    assert "0-empty.png" in download_file(page, "report.html").read_text("utf-8")


def test_other_data_has_no_audit(page):
    open_data(page, "xrays")
    expect(page.locator(".class b")).to_have_text([MARKUP, "clear", "consolidation"])
    expect(page.get_by_title("Audit")).to_have_count(0)


def test_delayed_response_preserves_edits(page):
    click_button(page, "Next: build a model")
    expect_visible(page, "--config default --out")
    with stall_server(page):
        select_option(page, "Start from", "demo: ")
        get_field(page, "Epochs").fill("7")
        get_field(page, "Trim blank borders").check()
    expect_visible(page, "--config demo --preprocess.trim true --trainer.max_epochs 7 --out")
    expect(get_field(page, "Epochs")).to_have_value("7")
    expect(get_field(page, "Frame the chest")).not_to_be_checked()
    get_field(page, "Trim blank borders").uncheck()


def test_choices_change_the_preview_and_the_command(page):
    after = page.get_by_alt_text("After preprocessing")
    get_field(page, "Median").fill("4")
    expect(page.get_by_role("alert")).to_contain_text("median must be a positive odd number")
    expect(after.or_(get_button(page, "Next: train it"))).to_have_count(0)
    get_field(page, "Median").fill("")
    before = page.get_by_alt_text("Before preprocessing")
    original, unfiltered = before.get_attribute("src"), after.get_attribute("src")
    get_field(page, "Median").fill("3")
    expect(after).not_to_have_attribute("src", unfiltered)
    expect(before).to_have_attribute("src", original)
    page.locator(".remove-all").filter(visible=True).click()
    expect_visible(page, "--features none")
    get_field(page, "Features").fill("HOG")
    get_field(page, "Features").press("Enter")
    get_field(page, "Features").blur()
    expect(get_field(page, "Command")).to_contain_text('[{"name": "hog", "size": 64}]')
    select_option(page, "Head", "gated: ")
    get_field(page, "Folds").fill("2")
    get_field(page, "Epochs").fill("1")
    expect_visible(
        page, "--head gated --preprocess.median 3 --trainer.max_epochs 1 --folds 2 --out"
    )
    expect(get_field(page, "Command")).not_to_contain_text("run-1")


def test_cancelled_training_resumes_after_reload(app, page, metrics_of):
    run = app.home / "runs/run-1"
    click_button(page, "Next: train it")
    expect(get_field(page, "Name of the run")).to_have_value("run-1")
    get_button(page, "Start training").dblclick()
    expect_visible(page, "run-1 is running")
    expect(page.get_by_role("alert")).to_have_count(0)
    training, idle_fork = psutil.Process(app.process.pid).children()
    while not (app.outside / "gate").exists():
        assert psutil.STATUS_ZOMBIE not in (training.status(), idle_fork.status())
        time.sleep(0.05)
    click_button(page, "Cancel")
    expect_visible(page, "run-1 was cancelled")
    assert any(run.glob(".unfinished/progress/network-*"))
    page.reload()
    open_screen(page, "Data")
    click_button(page, "Open")
    open_screen(page, "Train")
    click_button(page, "Resume training")
    expect_visible(page, "run-1 has finished")
    expect(page.locator(".log")).not_to_contain_text("(fold-0)")
    expect(page.locator(".charts [id^=line-]").first).to_be_attached()
    assert metrics_of(run)["data"]["folds"] == 2
    assert "median: 3" in (run / "config.yaml").read_text()


def test_heading_sorts_runs_and_row_shows_report(app, page, metrics_of):
    click_button(page, "Next: see the results")
    score = metrics_of(app.home / "runs/run-1")["accuracy"]
    selected_row = page.locator("tr[aria-current=true]")
    expect(selected_row).to_contain_text(f"{100 * score['low']:.1f}–{100 * score['high']:.1f}")
    names, report = page.locator("td:first-child"), page.get_by_title("Report").content_frame
    expect_visible(report, "2-fold cross-validation")
    for heading, order in [
        ("Run", ["clinical", "plain", "run-1"]),
        ("Run", ["run-1", "plain", "clinical"]),
        ("Finished", ["clinical", "plain", "run-1"]),
    ]:
        click_button(page, heading)
        expect(page.locator("th[aria-sort]")).to_have_text(heading)
        expect(names).to_have_text(order)
    click_button(page, "plain")
    expect_visible(report, "The report of plain")


def test_uploads_are_summarized_with_errors_first(app, page, tmp_path):
    pngs = sorted(app.home.glob("xrays/c*/*.png"))[:24]
    dicom = Dataset()
    dicom.SOPClassUID = uid.SecondaryCaptureImageStorage
    dicom.set_pixel_data(np.asarray(Image.open(pngs[0])), "MONOCHROME2", 8)
    dicom.save_as(tmp_path / "IM0001", enforce_file_format=True)
    (tmp_path / "notes.txt").write_text("no image")
    files = [*pngs, tmp_path / "IM0001", tmp_path / "notes.txt"]
    click_button(page, "Next: predict with it")
    expect(get_field(page, "Model")).to_have_value("plain")
    page.locator("input[type=file][multiple]").set_input_files(files)
    expect_visible(page, "plain on 26 files: 1 unreadable, ")
    rows = page.get_by_label("Predictions").locator("tbody tr")
    expect(rows).to_have_count(26)
    expect(rows.first).to_contain_text("notes.txtnot an image of a known format")
    expect(page.get_by_alt_text(f"Explanation of {pngs[0].name}")).to_be_visible()
    click_button(page, "IM0001")
    expect(page.get_by_alt_text("Explanation of IM0001")).to_be_visible()

    table = pd.read_csv(download_file(page, "predictions.csv"))
    expected = xrayfuse.predict(app.home / "runs/plain", files).assign(path=table["path"])
    assert table["path"].tolist() == [file.name for file in files]
    assert list(table) == list(expected)
    np.testing.assert_allclose(table.filter(like="p_"), expected.filter(like="p_"), atol=1e-5)


def test_model_selection_persists(page):
    open_screen(page, "Train")
    expect_visible(page, "run-1 has finished")
    open_screen(page, "Predict")
    expect_visible(page, "plain on 26 files")
    page.reload()
    expect_visible(page, "plain on 26 files")
    expect(get_field(page, "Model")).to_have_value("plain")


def test_results_track_selected_run(app, page):
    runs, alert = app.home / "runs", page.get_by_role("alert")
    results = page.locator("table, .explanation, iframe")
    select_option(page, "Model", "run-1")
    expect_visible(page, f"{MARKUP}, %")
    select_option(page, "Model", "clinical")  # Before the explanation is ready.
    expect_visible(page, "Imputed: age")

    shutil.copytree(runs / "plain", runs / "clinical", dirs_exist_ok=True)
    expect_visible(page, "consolidation, %")
    expect(page.get_by_text("Imputed: age")).to_have_count(0)
    (runs / "clinical/model/arrays.safetensors").write_bytes(b"")
    expect(alert).to_contain_text("damaged")
    expect(results).to_have_count(0)

    open_screen(page, "Results")
    expect_visible(page.get_by_title("Report").content_frame, "The report of plain")
    shutil.rmtree(runs / "clinical")
    expect(alert).to_contain_text("'clinical' is no longer in runs")
    expect(page.get_by_title("Report")).to_have_count(0)


def test_narrow_viewport_has_no_overflow_or_broken_words(page):
    click_button(page, "plain")
    page.set_viewport_size({"width": 390, "height": 800})
    for screen, text in [("Predict", "26 files"), ("Data", "60 images"), ("Build", "Gabor: ")]:
        open_screen(page, screen)
        expect_visible(page, text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate(FIND_WRAPPED_WORDS_JS) == []


def test_page_makes_no_external_requests_and_escapes_markup(app, page):
    assert len(app.requests) > 20
    allowed = (urljoin(app.address, "/"), "data:", "blob:")
    assert [url for url in app.requests if not url.startswith(allowed)] == []
    assert page.locator(".injected").count() == 0
    assert f"{app.address}x" not in app.requests


def test_server_binds_loopback_and_rejects_other_origins(app, page):
    def request_path(path="", **headers):
        return page.request.get(app.address + path, headers=headers, max_redirects=0)

    sockets = psutil.Process(app.process.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert "default-src 'self'" in request_path().headers["content-security-policy"]
    assert (
        request_path(Host="other.invalid").status
        == request_path(Origin="http://other.invalid").status
        == 403
    )
    assert "only its own page" in request_path(f"gradio_api/file={app.address}").text()
    for file in (app.outside / "private.txt", app.home / "runs/plain/splits.csv"):
        assert request_path(f"gradio_api/file={file}").status == 403


def test_all_routes_require_token(app, page):
    origin, token = urljoin(app.address, "/"), urlsplit(app.address).path.strip("/")
    upload = next(app.temporary.rglob("IM0001"))
    api_routes = ["info", "startup-events", "queue/join", "queue/data", "upload", f"file={upload}"]
    for prefix in ("", f"{token[:-1]}/", f"{token}0/", "é/"):
        for route in ("", "config", *(f"gradio_api/{route}" for route in api_routes)):
            for method in ("GET", "POST"):
                response = page.request.fetch(origin + prefix + route, method=method)
                assert response.status == 401
                assert token not in response.text()
    assert page.request.get(f"{app.address}gradio_api/file={upload}").ok
    assert page.request.get(app.address.rstrip("/")).headers["referrer-policy"] == "same-origin"
    assert page.context.cookies() == []
    assert app.log.read_text().count(token) == 1


def test_recipe_selected_after_reload_is_trained(app, page):
    page.reload()
    select_option(page, "Start from", "fast: ")
    select_option(page, "Network", "run:runs/run-1: ")
    expect_visible(page, "--config fast --network run:runs/run-1 --preprocess.frame false")
    expect(get_field(page, "Median")).to_be_disabled()
    expect(get_field(page, "Median")).to_have_value("3")
    click_button(page, "Next: train it")
    expect(get_field(page, "Name of the run")).to_have_value("run-2")
    click_button(page, "Start training")
    expect_visible(page, "run-2 is running")
    (job,) = psutil.Process(app.process.pid).children()
    recipe = yaml.safe_load(Path(job.cmdline()[job.cmdline().index("--config") + 1]).read_text())
    assert recipe["features"][0]["name"] == "scattering"
    assert recipe["network"] == {"name": "run:runs/run-1"}


def test_exit_deletes_uploads_and_terminates_jobs(app, page):
    jobs = psutil.Process(app.process.pid).children()
    assert jobs and list(app.temporary.rglob("IM0001"))
    page.close()
    app.process.terminate()
    app.process.wait()
    assert not any(job.is_running() for job in jobs)
    assert [file for file in app.temporary.rglob("*") if file.is_file()] == []
    assert "Traceback" not in app.log.read_text()
