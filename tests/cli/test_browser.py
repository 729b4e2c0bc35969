"""The report of a real run, as headless Chromium lays it out with no network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.checkpoint.runs import options_for, train
from tests.cli.folders import report

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;<script>"
# The report runs no script, so a page around it takes the measurements.
PROBE = """<!doctype html><pre></pre><iframe width=1200 height=1500 src="run/report.html" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const inside = (a, b) => a.left > b.left - 1 && a.right < b.right + 1 && a.top > b.top - 1 && a.bottom < b.bottom + 1;
  const box = element => element.getBoundingClientRect();
  document.querySelector('pre').textContent = JSON.stringify({
    text: page.body.textContent,
    active: all('script, img, link, a, iframe, object, [src], [href], [onerror]').length,
    loaded: this.contentWindow.performance.getEntriesByType('resource').length,
    drawn: all('svg').filter(svg => [...svg.querySelectorAll('polyline, path:not(.grid)')].some(
      shape => box(shape).width > box(svg).width / 10)).map(svg => svg.getAttribute('aria-label')),
    clipped: all('svg *').filter(shape => !inside(box(shape), box(shape.closest('svg')))).map(x => x.outerHTML),
    columns: new Set(all('main .card').map(card => box(card).left)).size,
    overflows: page.documentElement.scrollWidth > 1200,
  })"></iframe>"""


@pytest.fixture
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path or not os.environ.get("CI"), "CI must install Chromium."
    return path or pytest.skip("needs Chromium")


def measure(chromium, folder):
    (folder / "probe.html").write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # It does not start as root otherwise.
    arguments = [chromium, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))


def test_every_picture_is_drawn_nothing_is_loaded_and_names_stay_text(chromium, tmp_path, folders):
    options = options_for(folders("mixtral"), tmp_path, output_dir=str(tmp_path / MARKUP), offload=True, eval_steps=4)
    data = str(shutil.copy(options["data"], tmp_path / f"{MARKUP}.jsonl"))
    train(options | {"data": data, "eval_data": data})
    plan = json.loads((tmp_path / MARKUP / "plan.json").read_text())
    plan |= {"summary": MARKUP, "hardware": MARKUP, "streams": plan["streams"] | {MARKUP: [[MARKUP, 1000]]}}
    (tmp_path / MARKUP / "plan.json").write_text(json.dumps(plan))
    report(tmp_path / MARKUP)
    (tmp_path / MARKUP).rename(tmp_path / "run")

    page = measure(chromium, tmp_path)
    text = page.pop("text")
    curves = ["Loss", "Learning rate", "Gradient norm", "Tokens per second", "Balance loss"]
    drawn = [*curves, "Eval token accuracy", "Expert load", "Experts in use", "Simulated step"]
    assert page == {"active": 0, "loaded": 0, "drawn": drawn, "clipped": [], "columns": 3, "overflows": False}
    assert text.count(MARKUP) == 7  # the title, the data under it, a stream, the plan and three options
    assert all(words in text for words in ("8 of 8", "Last eval loss", "not measured"))
