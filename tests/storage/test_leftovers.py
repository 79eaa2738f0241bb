"""Folders that outlive their run are removed once nothing has written to them for long enough."""

import os
import re
import time

from distcal.storage.leftovers import discard_idle
from distcal.storage.paths import locate
from tests import stores

OURS = re.compile(r"\.ours-\d")
DAY = 24 * 3600


def test_on_a_disk_only_our_idle_folders_go(tmp_path):
    for name in ".ours-1", ".ours-2", ".ours-and-more", "theirs":
        (tmp_path / name / "state").mkdir(parents=True)
        (tmp_path / name / "state" / "file").touch()
    (tmp_path / ".ours-3").symlink_to("theirs")
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 2 * DAY,) * 2, follow_symlinks=False)
    (tmp_path / ".ours-2" / "state" / "file").write_text("saved just now")
    assert discard_idle(tmp_path, OURS, 3 * DAY) == []
    assert discard_idle(tmp_path, OURS, DAY) == [tmp_path / ".ours-1"]
    kept = {path.parents[1].name for path in tmp_path.glob("*/state/file")}
    assert kept == {".ours-2", ".ours-3", ".ours-and-more", "theirs"}
    assert discard_idle(tmp_path / "absent", OURS, DAY) == []


def test_in_a_bucket_likewise():
    with stores.local_s3() as store:
        store.fs.mkdir("polls")
        store.fs.pipe({"polls/out/.ours-1/state/file": b"1", "polls/out/theirs/file": b"2"})
        parent = locate("s3://polls/out")
        assert discard_idle(parent, OURS, 600) == []
        assert discard_idle(parent, OURS, -600) == [parent / ".ours-1"]
        assert store.fs.find("polls") == ["polls/out/theirs/file"]
