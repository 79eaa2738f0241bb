"""The files of `deploy` are validated, and their own commands run as plain processes.

No container engine, Kubernetes or Slurm is involved. Only places change: a container's folders
become temporary ones, and every server listens on a free port of the loopback address.
scripts/try_slurm.py uses a real Slurm.
"""

import json
import re
import shlex
import shutil
import sys
import tomllib
import urllib.request
from contextlib import ExitStack

import pandas as pd
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import distcal
from distcal.execution import cluster
from tests import oracles, samples
from tests.processes import wait_until
from tests.tools import CHECKOUT, activated, program, succeeds, with_descendants

DEPLOY = CHECKOUT / "deploy"
MANIFESTS = sorted((DEPLOY / "kubernetes").iterdir())
ALLOCATOR = {name: str(value) for name, value in cluster._ALLOCATOR.items()}
P = samples.softmax(60)


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    samples.frame(P).to_parquet(folder / "in.parquet")
    samples.write_targets(folder / "targets.csv")
    job = 'input = "in.parquet"\ntargets = "targets.csv"\noutput = "out"\nworkers = 8\n'
    (folder / "job.toml").write_text(f'{job}order = "strict"\n')
    return folder


def assert_calibrated_on_dask(data):
    assert distcal.Summary.read(data / "out" / "_summary.json").engine == "dask"
    q = pd.read_parquet(data / "out").filter(like="q_").to_numpy()
    oracles.assert_guarantees(P, q, samples.SHARES)


def pins(lock, python="3.11"):
    lines = re.findall(r"^\w[^\\\n]*", (CHECKOUT / lock).read_text(), re.MULTILINE)
    release = {"python_version": python, "python_full_version": f"{python}.0"}
    return {
        pin.name: str(pin.specifier).removeprefix("==")
        for pin in map(Requirement, lines)
        if pin.marker is None or pin.marker.evaluate(release)
    }


@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize(
    ("lock", "extras"),
    [
        ("deploy/requirements.txt", ["s3", "delta"]),
        ("tests/requirements.txt", ["test", "lint"]),
        ("tests/airflow/requirements.txt", ["airflow"]),
    ],
)
def test_each_lock_covers_its_dependencies(lock, extras, python):
    """If this fails, run deploy/lock."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    locked = pins(lock, python)
    for needed in map(Requirement, project["dependencies"] + optional):
        assert locked[canonicalize_name(needed.name)] in needed.specifier
    assert "://" not in (CHECKOUT / lock).read_text()


def test_the_image_has_the_versions_that_are_tested():
    assert pins("deploy/requirements.txt").items() <= pins("tests/requirements.txt").items()


def instructions():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line and line[0] != "#"]


def test_the_image_s_environment_builds_from_what_it_copies(tmp_path):
    program("uv")
    (source := tmp_path / "src").mkdir()
    sent = (CHECKOUT / ".dockerignore").read_text().splitlines()
    for verb, text in instructions():
        if verb == "COPY" and not text.startswith("--from"):
            *names, folder = text.split()
            (source / folder).mkdir(exist_ok=True)
            for name in names:
                assert f"!{name}" in sent
                if (CHECKOUT / name).is_dir():
                    shutil.copytree(CHECKOUT / name, source / folder, dirs_exist_ok=True)
                else:
                    shutil.copy(CHECKOUT / name, source / folder)
        elif verb == "RUN" and text.startswith("uv "):
            command = shlex.split(text.replace("/opt/distcal", str(tmp_path / "env")))
            succeeds(command, cwd=source, env=activated(UV_PYTHON=sys.executable))
    command = json.loads(dict(instructions())["CMD"])
    inside = {"cwd": tmp_path, "env": {"PATH": str(tmp_path / "env" / "bin")}}
    assert "verify" in succeeds(command, **inside)
    succeeds(["python", "-c", "import deltalake, openpyxl, pyreadstat, s3fs"], **inside)


def test_the_image_is_not_root_s_and_sets_up_the_allocator():
    assert int(dict(instructions())["USER"].split(":")[0]) > 0  # Kubernetes needs a number.
    assert ALLOCATOR.items() <= variables(instructions()).items()


def test_the_image_runs_with_the_settings_that_it_was_warmed_with():
    steps = instructions()
    at = steps.index(("RUN", "distcal warm"))
    assert "FROM" not in dict(steps[at:])
    assert not [name for name in variables(steps[at:]) if name.startswith("NUMBA")]
    assert not variables(steps)["NUMBA_CACHE_DIR"].startswith("/tmp")  # A volume may hide that.


def variables(steps):
    return dict(text.split("=") for verb, text in steps if verb == "ENV")


def run_as_processes(commands, host, data, probe=None):
    """`commands` are the scheduler's, a worker's and the job's. `host` names the scheduler."""
    scheduler, worker, job = commands
    announced, port = data.parent / "scheduler.json", scheduler[scheduler.index("--port") + 1]
    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

    def here(command):
        assert [word for word in command if "://" in word] == [f"tcp://{host}:{port}"]
        return [re.sub("^/data", str(data), address if "://" in w else w) for w in command]

    with ExitStack() as stack:
        settings = {"cwd": data, "env": activated(**ALLOCATOR)}
        free = ["--port", "0", "--scheduler-file", announced]
        stack.enter_context(with_descendants([*scheduler, *loopback, *free], **settings))
        wait_until(lambda: announced.exists() and announced.read_text().endswith("}"))
        identity = json.loads(announced.read_text())
        address = identity["address"]
        spill = ["--local-directory", data.parent]
        stack.enter_context(with_descendants([*here(worker), *loopback, *spill], **settings))
        succeeds(here(job), **settings)
        if probe:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://127.0.0.1:{identity['services']['dashboard']}{probe}").close()
    assert_calibrated_on_dask(data)


def test_compose(data):
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "--profile", "job"]
    resolved = succeeds([*command, "config", "--format", "json"], cwd=data, env=activated(PWD=data))
    services = json.loads(resolved)["services"]
    for service in services.values():
        assert "ports" not in service
        assert [(v["source"], v["target"]) for v in service["volumes"]] == [(str(data), "/data")]
    commands = [services[name]["command"] for name in ("scheduler", "worker", "job")]
    run_as_processes(commands, "scheduler", data)


@pytest.mark.parametrize("page", ["deploy/compose.yaml", "docs/operations.md"])
def test_the_compose_recipe_leaves_the_workers_as_scaled(page):
    """`run` otherwise brings the services that a job depends on to their declared replicas."""
    (flags,) = re.findall(r"docker compose run (.*) job", (CHECKOUT / page).read_text("utf-8"))
    assert "--no-deps" in flags.split()


def test_kubernetes(data):
    succeeds([program("kubernetes-validate"), "--strict", *MANIFESTS])
    objects = [found for path in MANIFESTS for found in yaml.safe_load_all(path.read_text())]
    pods = [found["spec"]["template"] for found in objects if "template" in found["spec"]]
    roles = {pod["metadata"]["labels"]["role"]: pod for pod in pods}
    scheduler, worker, job = (
        roles[role]["spec"]["containers"][0] for role in ("scheduler", "worker", "job")
    )
    (service,) = (found for found in objects if found["kind"] == "Service")
    assert service["spec"]["selector"] == roles["scheduler"]["metadata"]["labels"]
    assert str(service["spec"]["ports"][0]["port"]) in scheduler["command"]
    assert all({"name": "data", "mountPath": "/data"} in c["volumeMounts"] for c in (worker, job))
    commands = [container["command"] for container in (scheduler, worker, job)]
    probe = scheduler["readinessProbe"]["httpGet"]["path"]
    run_as_processes(commands, service["metadata"]["name"], data, probe)


def test_slurm(data, tmp_path):
    """Scripts stand in for `srun`, which starts one task here, and for `squeue`."""
    program("openssl")
    (shims := tmp_path / "bin").mkdir()
    srun = f'shift 2; "$@"; echo $? > {shlex.quote(str(ended := tmp_path / "ended"))}'
    for name, body in ("srun", srun), ("squeue", "echo 7; echo 12"):
        (shims / name).write_text(f"#!/bin/sh\n{body}\n")
        (shims / name).chmod(0o755)
    live = {".distcal-ours.12.abcdef", ".distcal-theirs.1.abcdef"}
    for name in *live, ".distcal-ours.1.abcdef", ".distcal-ours.7.abcdef":
        (data / name).mkdir()
    slurm = {"SLURM_CLUSTER_NAME": "ours", "SLURM_JOB_ID": 7, "DISTCAL_INTERFACE": "lo"}
    environment = activated(PATH=f"{shims}:{activated()['PATH']}", **slurm)
    command = [DEPLOY / "slurm.sh", "job.toml", "--seed", "7"]
    with with_descendants(command, cwd=data, env=environment) as script:
        assert script.wait() == 0
    assert ended.read_text() == "0\n"  # The step was not killed.
    assert_calibrated_on_dask(data)
    assert distcal.Summary.read(data / "out" / "_summary.json").options["seed"] == 7
    assert {path.name for path in data.glob(".*")} == live  # Its key is gone, and dead jobs' too.


def test_the_shell_scripts_pass_shellcheck():
    scripts = ["deploy/slurm.sh", "deploy/lock", ".ci/run", "scripts/test"]
    succeeds([program("shellcheck"), *scripts], cwd=CHECKOUT)
