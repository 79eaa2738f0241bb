"""Make docs/report.png: the top of the demo table's report, as Chromium shows it."""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from playwright.sync_api import sync_playwright

import distcal

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"
WIDTH = 1000
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


def main() -> None:
    executable = shutil.which("chromium") or sys.exit("Put chromium on the PATH.")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder) / "report.html"
        shutil.copytree(Path(distcal.__file__).parent / "demo", folder, dirs_exist_ok=True)
        with chdir(folder):  # so that the page shows short paths
            job = "anes96.csv", "anes96.targets.csv", "calibrated.csv"
            distcal.run(*job, report=path.name, label="label", distance="kl", bands=10)
        arguments = [f"--disable-{name}" for name in QUIET]
        browser = playwright.chromium.launch(executable_path=executable, args=arguments)
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto(path.as_uri())
        bottom = page.evaluate(
            "document.getElementById('guarantees').getBoundingClientRect().bottom"
        )
        page.set_viewport_size({"width": WIDTH, "height": round(bottom) + 20})
        page.screenshot(path=PICTURE)
    print(f"{PICTURE}: {PICTURE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
