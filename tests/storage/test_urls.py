"""Jobs at URLs: S3 as a local moto server gives it, and HTTP with a password."""

import io
import json
import sys
import traceback
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fsspec.registry import _registry
from pandas.testing import assert_frame_equal
from s3fs import S3FileSystem
from werkzeug import Request, Response
from werkzeug.utils import send_file

import distcal
from distcal.execution import placement
from distcal.solvers import qp
from distcal.storage.paths import locate, shown, written_whole
from tests import samples, stores
from tests.processes import dask_cluster

SWEEPS = {"solver": "admm", "partition_rows": 170, "gap": 0.2, "tol": 1e-2}


@pytest.fixture(scope="module")
def server():
    with stores.local_s3() as server:
        yield server


@pytest.fixture
def table(table):
    """So few distinct rows that one task solves them, however small the partitions."""
    table = pd.concat([table[:12]] * 5, ignore_index=True).assign(id=table["id"])
    table.to_parquet("in.parquet")
    table.to_csv("in.csv", index=False)
    return table


class Bucket:
    def __init__(self, fs):
        self.fs, self.url = fs, f"s3://{uuid.uuid4().hex}"
        fs.mkdir(self.url)

    def __truediv__(self, key):
        return f"{self.url}/{key}"

    def names(self, below=""):
        return [name.partition("/")[2] for name in self.fs.find(self / below)]

    def table(self, key):
        parts = (self.fs.cat_file(self / k) for k in self.names(key) if not k.endswith(".json"))
        read = pd.read_csv if key.endswith(".csv") else pd.read_parquet
        return pd.concat([read(io.BytesIO(part)) for part in parts], ignore_index=True)

    def run(self, output="out", input="in.parquet", **options):
        return distcal.run(self / input, self / "targets.csv", self / output, **options)


@pytest.fixture
def s3(server, table):
    """A new bucket, with the files of `table`."""
    server.mend()
    bucket = Bucket(server.fs)
    for name in "in.csv", "in.parquet", "targets.csv":
        server.fs.put_file(name, bucket / name)
    return bucket


@pytest.fixture
def in_process(monkeypatch):
    """However many parts a job has."""
    runner = distcal.execution.cluster.Cluster.runner
    monkeypatch.setattr(
        "distcal.execution.cluster.Cluster.runner",
        lambda self, _, spill: runner(self, False, spill),
    )


INPUTS = ["in.csv", "in.parquet", "targets.csv"]


class Interrupted(Exception):
    pass


def test_s3_to_s3_on_real_workers(s3, server, tmp_path, monkeypatch):
    """One cluster serves every step, so its processes hold whatever fsspec has cached."""
    p = samples.softmax(300)
    rows = samples.frame(p).assign(state=[0, 1, 2] * 100)
    for k in range(2):
        server.fs.pipe_file(s3 / f"in/day={k}/a.parquet", rows[150 * k :][:150].to_parquet())
    monkeypatch.setattr(
        placement, "sweeps_fit_in_memory", lambda *_: False
    )  # asks for a disk cache

    def interrupt(progress):
        if progress.sweeps == 20:
            raise Interrupted

    with dask_cluster(tmp_path) as cluster:
        job = {"input": "in", "scheduler": cluster.address, **SWEEPS}
        saving = {"checkpoint": s3 / "saved", "scratch": s3 / "scratch"}
        with pytest.raises(Interrupted):
            s3.run(**job, **saving, progress=interrupt)
        assert not s3.names("out")
        resumed = s3.run(**job, **saving, summary=s3 / "logs/run.json")
        assert "a checkpoint that had 10 sweeps" in resumed.warnings[0]
        assert (resumed.engine, resumed.partitions) == ("dask", 2)
        plain = distcal.calibrate(p, samples.SHARES, **SWEEPS)
        assert np.array_equal(s3.table("out").filter(like="q_"), plain.q)
        assert s3.table("out")["day"].tolist() == ["0"] * 150 + ["1"] * 150
        assert json.loads(server.fs.cat_file(s3 / "logs/run.json")) == resumed.to_dict()

        totals = {s: dict(zip("abcd", samples.shares(4, s), strict=True)) for s in range(3)}
        job = {"by": "state", "scheduler": cluster.address}
        distcal.run(s3 / "in", totals, s3 / "out", overwrite=True, checkpoint=s3 / "by", **job)
        assert s3.names("out") == ["out/_summary.json", "out/part-00000.parquet"]
        assert distcal.verify(s3 / "out", totals, **job).holds

    assert not [key for key in s3.names() if "partial" in key]
    stored = b"".join(server.fs.cat_file(s3 / key) for key in s3.names())
    for secret in stores.KEY_ID, stores.SECRET_KEY, stores.TOKEN:
        assert secret.encode() not in stored + (tmp_path / "dask.log").read_bytes()


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("source", "output"), [("in.csv", "o.parquet"), ("in.parquet", "o.csv")])
def test_a_single_file_has_the_bytes_that_a_disk_gets(s3, source, output):
    s3.run(output, source, partition_rows=25)
    distcal.run(source, "targets.csv", output, partition_rows=25)
    assert s3.fs.cat_file(s3 / output) == Path(output).read_bytes()
    assert s3.names() == sorted([*INPUTS, output, f"{output}.summary.json"])


def test_finished_strata_are_read_back(s3, table, monkeypatch):
    table.assign(state=[0, 1] * 30).to_parquet("in.parquet")
    totals = {s: dict(zip("abcd", samples.shares(4, s), strict=True)) for s in range(2)}
    distcal.run("in.parquet", totals, "first", by="state", checkpoint=s3 / "saved")
    monkeypatch.setattr(qp, "solve", None)
    distcal.run("in.parquet", totals, "second", by="state", checkpoint=s3 / "saved")
    assert_frame_equal(pd.read_parquet("second"), pd.read_parquet("first"), check_exact=True)


@pytest.mark.parametrize("output", ["out", "out.csv"])
def test_the_summary_goes_first_and_comes_last_and_reuse_writes_nothing(s3, server, output):
    s3.run(output)
    with pytest.raises(distcal.InputError, match="--overwrite"):
        s3.run(output, weight="w", reuse=True)
    server.mend()
    s3.run(output, weight="w", overwrite=True)
    first, *between, last = [
        w for w in server.writes if w[1].split("/")[-1] and "/." not in w[1] and w[0] != "POST"
    ]
    assert (first[0], last[0], first[1]) == ("DELETE", "PUT", last[1])
    assert between
    assert last[1].endswith("summary.json")
    server.mend()
    assert "Reused" in s3.run(output, weight="w", reuse=True, scratch=s3 / "s").warnings[0]
    assert server.writes == []


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("lost_at", [("DELETE", "part-00001"), ("PUT", "part-00001")])
def test_an_overwrite_that_fails_part_way_is_refused_and_then_cleared(s3, server, lost_at):
    s3.run(partition_rows=30)
    server.fails = lambda r: r.method == lost_at[0] and f"/out/{lost_at[1]}" in r.path
    job = {"weight": "w", "order": "strict", "partition_rows": 30}
    with pytest.raises(distcal.ResourceError, match="Storage failed"):
        s3.run(**job, overwrite=True)
    server.mend()
    assert s3.names("out")
    for read in distcal.verify, lambda *paths: distcal.run(*paths, "again", output_prefix="r_"):
        with pytest.raises(distcal.InputError, match="incomplete output"):
            read(s3 / "out", "targets.csv")
    assert s3.run(**job, reuse=True).warnings == []
    assert len(s3.names("out")) == 3
    assert distcal.verify(s3 / "out", "targets.csv", weight="w").holds


def test_a_file_whose_summary_never_came_is_replaced(s3, server):
    server.fails = lambda r: r.method == "PUT" and r.path.endswith("summary.json")
    with pytest.raises(distcal.ResourceError):
        s3.run("out.csv")
    server.mend()
    assert s3.run("out.csv").converged
    assert s3.names() == sorted([*INPUTS, "out.csv", "out.csv.summary.json"])


def test_nothing_that_is_not_ours_is_cleared(s3):
    s3.fs.put_file("in.parquet", s3 / "out/part-00000.parquet")
    with pytest.raises(distcal.InputError, match="will not delete it"):
        s3.run(overwrite=True)
    with pytest.raises(distcal.InputError, match="Add --overwrite"):
        s3.run("in.csv")
    with pytest.raises(distcal.InputError, match="would change the input"):
        s3.run("out/more", "out")


def test_an_upload_that_fails_leaves_the_old_object(s3):
    path = locate(s3 / "targets.csv")

    def write():
        with written_whole(path) as file, io.TextIOWrapper(file) as text:
            text.write("half")
            raise Interrupted

    with pytest.raises(Interrupted):
        write()
    assert path.read_bytes() == Path("targets.csv").read_bytes()


@pytest.mark.parametrize("stage", ["starting", "reading", "measuring"])
def test_a_lost_store_is_worth_a_retry(s3, server, stage):
    def lose(progress):
        if progress.stage.startswith(stage):
            server.fails = lambda request: stage != "reading" or request.method == "GET"

    with pytest.raises(distcal.ResourceError, match="Storage failed at s3://"):
        s3.run(progress=lose)
    server.mend()
    assert not s3.names("out")


def test_what_a_retry_cannot_mend_is_bad_input(cli, s3, monkeypatch):
    def complaint(source, output):
        S3FileSystem.clear_instance_cache()
        outcome = cli(f"run {source} --targets targets.csv --output {output}")
        assert outcome.status == 2
        assert stores.TOKEN not in outcome.err
        return outcome.err

    assert "does not exist" in complaint("s3://absent/in.csv", "out")
    assert "bucket does not exist" in complaint("in.csv", "s3://absent/out")
    assert not s3.fs.exists("absent")
    assert "top of its store" in complaint("in.csv", s3.url)
    assert "for a pattern" in complaint("in.csv", s3 / "out[1]")
    assert "Check the URL" in complaint("nonsense://a/in.csv", "out")
    assert "xyz" not in complaint("in.csv", "s3://key:XYZ/more@absent/out").lower()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
    assert "was refused" in complaint(s3 / "in.csv", "out")
    assert "was refused (Bad token ***)" in complaint("in.csv", s3 / "out")
    monkeypatch.delitem(_registry, "s3")
    monkeypatch.delitem(_registry, "s3a", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "s3fs" in complaint(s3 / "in.csv", "out")


def test_synth_writes_to_a_url(s3):
    table, targets = distcal.synth(s3 / "made", 50)
    assert distcal.run(table, targets, "out").rows == 50
    assert s3.names("made") == ["made/table/part-00000.parquet", "made/targets.csv"]


@pytest.mark.parametrize(
    ("given", "safe"),
    [
        ("sftp://user:p@ss/w:rd@host:22/a.csv", "sftp://user:***@host:22/a.csv"),
        ("https://token@host/a.csv?sig=x/y&n=1", "https://***@host/a.csv?***"),
        ("zip://a.csv::ftp://user:pass@host/a.zip", "zip://a.csv::ftp://user:***@host/a.zip"),
        ("http://host:80/a@b.csv", "http://host:80/a@b.csv"),
        ("abfs://box@account/a", "abfs://box@account/a"),
        ("../why?.csv", "../why?.csv"),
    ],
)
def test_a_path_is_shown_without_its_secrets(given, safe):
    assert shown(given) == safe


def test_a_password_and_a_signature_reach_no_record(cli, table, scheduler, tmp_path):
    secrets, statuses = ["hunter2-password", "signature-1234"], []

    @Request.application
    def site(request):
        if statuses or [request.authorization.password, request.args["sig"]] != secrets:
            return Response(status=statuses[0] if statuses else 401)
        return send_file(tmp_path / request.path[1:], request.environ)

    def fail(progress):
        statuses.extend([503] * progress.stage.startswith("reading"))

    with stores.serving(site) as host:
        url = f"http://user:{secrets[0]}@{host}/{{}}?sig={secrets[1]}".format
        job = f"run {url('in.parquet')} --targets {url('targets.csv')} --scheduler {scheduler}"
        outcomes = [
            cli(f"{job} --output out --checkpoint saved"),
            cli(f"{job} --output other --weight absent"),
            cli(f"{job.replace('password', 'password!')} --output other"),
            cli(f"{job} --output {url('out')}"),
        ]
        with pytest.raises(distcal.ResourceError, match="503") as on_a_worker:
            distcal.run(url("in.csv"), "targets.csv", "other", scheduler=scheduler, progress=fail)
    outcomes.append(cli(f"{job} --output other"))
    assert [outcome.status for outcome in outcomes] == [0, 2, 2, 2, 5]
    assert f"http://user:***@{host}/in.parquet?***" in outcomes[1].err

    files = [*tmp_path.rglob("*"), *tmp_path.parent.glob("cluster*/dask.log")]
    records = [path.read_text("latin-1") for path in files if path.is_file()]
    assert any("Compute Failed" in record for record in records)
    records += [*map(str, outcomes), *traceback.format_exception(on_a_worker.value)]
    assert not [record for record in records if any(secret in record for secret in secrets)]
