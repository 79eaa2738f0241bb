"""Make docs/report.png: the top of the demo table's report, as Chromium shows it."""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from playwright.sync_api import sync_playwright

import distcal
from distcal.api.job_request import JobRequest
from distcal.api.reporting import Reporter
from distcal.engines.store import Store
from distcal.progress import ignore

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"
WIDTH = 1000
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


def demo_page() -> str:
    reporter = Reporter(ignore, "label")
    with chdir(Path(distcal.__file__).parent):  # so that the page shows a short path
        request = JobRequest.with_targets("demo/anes96.csv", "demo/anes96.targets.csv", {})
        with request.job(reporter) as (job, _):
            return reporter.page(job, *job.solve(Store()))


def main() -> None:
    executable = shutil.which("chromium") or sys.exit("Put chromium on the PATH.")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder) / "report.html"
        path.write_text(demo_page(), encoding="utf-8")
        arguments = [f"--disable-{name}" for name in QUIET]
        browser = playwright.chromium.launch(executable_path=executable, args=arguments)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto(path.as_uri())
        bottom = page.evaluate("document.getElementById('maps').getBoundingClientRect().bottom")
        page.set_viewport_size({"width": WIDTH, "height": round(bottom) + 20})
        page.screenshot(path=PICTURE)
    print(f"{PICTURE}: {PICTURE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
