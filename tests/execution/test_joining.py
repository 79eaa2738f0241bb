"""Joining real `dask` processes over TLS, and what is checked before any work."""

import gzip
import os
import shutil
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask
import pandas as pd
import pytest
from distributed import Client

import distcal
from distcal.build import BUILD
from distcal.execution.dask_runner import DaskRunner
from distcal.job.request import Request
from distcal.progress import ignore
from distcal.storage.paths import locate, write_bytes
from distcal.tables.output.destination import Destination
from tests import certificates, oracles
from tests.processes import dask_cluster
from tests.samples import SHARES

RUN = "run in.parquet --targets targets.csv --output out"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def secure(tmp_path_factory, tls):
    with dask_cluster(tmp_path_factory.mktemp("secure"), tls=tls) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def admin(secure):
    with Client(secure.address, security=secure.security, set_as_default=False) as client:
        yield client


def flags(ca_file, cert, key):
    return f"--tls-ca-file {ca_file} --tls-cert {cert} --tls-key {key}"


def address_of(name, client):
    return next(a for a, w in client.scheduler_info()["workers"].items() if w["name"] == name)


def refused(outcome, status, *words):
    assert outcome.status == status
    assert all(word in outcome.err for word in words), outcome.err
    assert "reading" not in outcome.err
    assert not [path for path in Path().iterdir() if "out" in path.name]


def test_a_job_runs_over_tls(cli, table, secure, tls):
    assert secure.address.startswith("tls://")
    outcome = cli(f"{RUN} --order strict --scheduler {secure.address} {flags(*tls)}")
    assert (outcome.status, "on Dask" in outcome.out) == (0, True)
    q = pd.read_parquet("out").filter(like="q_").to_numpy()
    oracles.assert_guarantees(table.filter(like="p_"), q, SHARES)


@pytest.mark.parametrize("flag", ["--scheduler-file", "--scheduler"])
def test_a_scheduler_file_is_awaited_and_dasks_settings_are_used(cli, table, secure, tls, flag):
    names = (f"distributed.comm.tls.{name}" for name in ("ca-file", "client.cert", "client.key"))
    shutil.copy(secure.file, "draft")
    threading.Timer(0.3, os.rename, [Path("draft").resolve(), Path("s.json").resolve()]).start()
    with dask.config.set(dict(zip(names, map(str, tls), strict=True))):
        assert "Dask, 2 workers" in cli(f"{RUN} --dry-run {flag} s.json").out


def test_a_bad_scheduler_file(cli, table):
    refused(cli(f"{RUN} --scheduler-file absent --timeout 0.1"), 5, "No scheduler wrote absent")
    refused(cli(f"{RUN} --scheduler targets.csv"), 2, "not a readable scheduler file")
    refused(cli(f"{RUN} --scheduler-file . "), 2, "a folder")
    refused(cli(f"{RUN} --scheduler-file s.json --workers 1"), 2, "Choose one")


def test_bad_tls_settings(cli, table, secure, tls, tmp_path):
    (ca_file, cert, key), theirs = tls, certificates.issue(tmp_path / "theirs")
    run = f"{RUN} --timeout 2 --scheduler {secure.address}"
    refused(cli(run), 2, "needs --tls-ca-file")
    refused(cli(f"{run} {flags(ca_file, cert, 'absent.pem')}"), 2, "absent.pem is not a file")
    refused(cli(f"{run} {flags(ca_file, cert, theirs[2])}"), 2, "cannot be loaded")
    refused(cli(f"{run} {flags(theirs[0], cert, key)}"), 2, "do not trust")
    rejected = cli(f"{run} {flags(ca_file, *theirs[1:])}")  # The hang-up may outrun its reason.
    refused(rejected, *((2, "do not trust") if "alert" in rejected.err else (5, "accepts --tls")))
    refused(cli(f"{run.replace('tls://', 'tcp://')} {flags(*tls)}"), 2, "not encrypted")
    refused(cli(f"{RUN} {flags(*tls)}"), 2, "only with --scheduler")


@contextmanager
def altered(run, package, version):
    """In another process, a package has this version, or with None cannot be imported."""
    change = "sys.modules[name] = None" if version is None else f"kept.__version__ = {version!r}"
    start = f"import importlib, sys; name = {package!r}; "
    keep = "kept = importlib.import_module(name); sys.kept = kept, kept.__version__; "
    run(exec, start + keep + change, {})
    try:
        yield
    finally:
        run(exec, start + "sys.modules[name], sys.modules[name].__version__ = sys.kept", {})


@pytest.mark.parametrize(
    ("package", "version", "words"),
    [
        ("distcal", "0.0.1", "has distcal 0.0.1, but"),
        ("pyarrow", "1.0", "has pyarrow 1.0, but"),
        ("numba", "0.1", "has numba 0.1, but"),
        ("distcal", None, "cannot import distcal"),
    ],
)
def test_a_worker_with_other_packages_is_named(cli, table, admin, tls, package, version, words):
    odd = address_of("w1", admin)
    with altered(lambda *call: admin.run(*call, workers=[odd]), package, version):
        outcome = cli(f"{RUN} --scheduler {admin.scheduler.address} {flags(*tls)}")
    refused(outcome, 2, f"The worker w1 at {odd} {words}")


@pytest.mark.parametrize("who", ["The worker w1", "The scheduler"])
def test_another_build_of_the_same_version_is_named(table, admin, who):
    on_worker = partial(admin.run, workers=[address_of("w1", admin)])
    run = admin.run_on_scheduler if who == "The scheduler" else on_worker
    change = "import distcal.build; distcal.build.BUILD = {!r}".format
    run(exec, change("0123"), {})
    try:
        with pytest.raises(distcal.InputError, match=f"{who} .*build 0123, but .* {BUILD}"):
            distcal.run("in.parquet", "targets.csv", "out", client=admin)
    finally:
        run(exec, change(BUILD), {})


def test_a_worker_that_was_never_checked_runs_no_task_of_another_build(admin, monkeypatch):
    assert DaskRunner(admin).call(abs, -1).get() == 1
    monkeypatch.setattr("distcal.build.BUILD", "0123")
    with pytest.raises(distcal.InputError, match=f"has distcal build {BUILD}, but the job .* 0123"):
        DaskRunner(admin).call(abs, -1).get()


def test_a_scheduler_without_distcal_is_named(table, admin):
    with (
        altered(admin.run_on_scheduler, "distcal", None),
        pytest.raises(distcal.InputError, match="The scheduler cannot import distcal"),
    ):
        distcal.run("in.parquet", "targets.csv", "out", client=admin)


@pytest.fixture
def private(admin):
    """A folder that every process has under one name, and that no two of them share."""
    folder = locate(f"memory://{uuid.uuid4().hex}")
    folder.mkdir()
    admin.run(folder.mkdir)
    return folder


@pytest.mark.parametrize("start", [distcal.run, distcal.plan])
@pytest.mark.parametrize("role", ["output", "checkpoint", "scratch"])
def test_a_folder_of_the_same_name_is_not_enough(table, admin, private, role, start):
    paths, seen = {"output": "out", role: f"{private}/x"}, []
    complaint = rf"The worker w\d at tls://\S+ \(and 1 more\) cannot write .*{role} {private}/x"
    with pytest.raises(distcal.InputError, match=complaint):
        start("in.parquet", "targets.csv", **paths, client=admin, progress=seen.append)
    assert [event.stage for event in seen] == ["starting"]


def test_an_output_is_checked_as_the_table_is_opened(table, admin, private):
    with (
        Destination(private / "out", None, False).staging() as staging,
        pytest.raises(distcal.InputError, match="cannot write the output"),
        Request.of("in.parquet", {"client": admin}).opened(4, ignore, staging),
    ):
        pass


def test_a_worker_with_another_input_of_the_same_name_and_size_is_named(table, admin, private):
    path, text = private / "in.csv", Path("in.csv").read_bytes()
    write_bytes(path, text)
    admin.run(write_bytes, path, text, workers=[address_of("w0", admin)])
    for _ in "absent", "different":
        with pytest.raises(distcal.InputError, match=r"The worker w1 at \S+ cannot read the input"):
            distcal.run(str(path), "targets.csv", "out", client=admin)
        admin.run(
            write_bytes,
            path,
            text.replace(b"\n0030,", b"\n9930,"),
            workers=[address_of("w1", admin)],
        )


def test_a_packed_input_is_unpacked_where_workers_reach_it(table, admin, private):
    write_bytes(path := private / "in.csv.gz", gzip.compress(Path("in.csv").read_bytes()))
    assert distcal.run(str(path), "targets.csv", "out.csv", client=admin, order="strict").converged
    with pytest.raises(distcal.InputError, match="Give --scratch"):
        distcal.verify(gzipped("out.csv"), "targets.csv", client=admin)
    assert distcal.verify("out.csv.gz", "targets.csv", client=admin, scratch="shared").holds


def gzipped(name):
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    return f"{name}.gz"
