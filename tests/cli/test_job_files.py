import shutil
from pathlib import Path

import click
import pytest

import distcal
from distcal.cli import job_file
from distcal.cli.configurable import TABLE_COMMANDS, read_job
from distcal.cli.main import commands
from tests.tools import TESTS

JOB = 'input = "in.csv"\ntargets = "targets.csv"\noutput = "out"\n'
FORMATS = sorted(job.parent for job in (TESTS / "formats").glob("*/job.toml"))


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """The arguments that a command would be called with."""
    monkeypatch.chdir(tmp_path)

    def parse(text, line="run"):
        Path("job.toml").write_text(text, encoding="utf-8")
        name, *flags = line.split()
        return commands.commands[name].make_context(name, [*flags, "--config=job.toml"]).params

    return parse


def test_one_file_serves_run_and_verify_from_any_folder(cli, table, tmp_path, monkeypatch):
    Path("job.toml").write_text(JOB + 'weight = "w"\nmax-iter = 900\nties = "equal"\n')
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("run --config ../job.toml --ties stable").status == 0
    options = distcal.Summary.read("../out/_summary.json").options
    assert (options["weight"], options["max_iter"], options["ties"]) == ("w", 900, "stable")
    assert cli("verify --config ../job.toml").status == 0
    Path("../job.toml").write_text(JOB)  # without the weights
    assert cli("verify --config ../job.toml").status == 1
    assert not any(Path().iterdir())


def example(parameter):
    """A value that is not the default, in TOML and as words on the command line."""
    flag = [] if isinstance(parameter, click.Argument) else [parameter.opts[0]]
    if getattr(parameter, "is_flag", False):
        return str(parameter.flag_value is not False).lower(), flag
    if isinstance(parameter.type, click.Choice):
        return f'"{parameter.type.choices[-1]}"', [*flag, parameter.type.choices[-1]]
    return ('"1"' if job_file._kinds(parameter)[0] == (str,) else "1"), [*flag, "1"]


@pytest.mark.parametrize("name", TABLE_COMMANDS)
def test_every_option_means_in_a_file_what_it_means_as_a_flag(parsed, name):
    plain = TABLE_COMMANDS[name]
    examples = {parameter.name: example(parameter) for parameter in plain.params}
    text = f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, (value, _) in examples.items())
    words = [word for _, flag in examples.values() for word in flag]
    assert (
        parsed(text, name) == plain.make_context(name, words).params == read_job("job.toml", name)
    )


def test_paths_start_at_the_file_and_flags_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/analyst")
    Path("jobs").mkdir()
    Path("jobs/a.toml").write_text(
        'input = "s3://bucket/in"\ntargets = "t.csv"\noutput = "/data/out"\nscratch = "~/spill"\n'
        'checkpoint = "../saved"\nsummary = "s.json"\nweight = "w"\n',
        encoding="utf-8-sig",
    )
    assert read_job("jobs/a.toml", summary="here.json") == {
        "input": "s3://bucket/in",
        "targets": "jobs/t.csv",
        "output": "/data/out",
        "scratch": "/home/analyst/spill",
        "checkpoint": "jobs/../saved",
        "summary": "here.json",
        "weight": "w",
    }


def test_a_flag_beats_a_command_s_table_which_beats_the_top_level(parsed):
    text = JOB + 'seed = 1\ntol = 1e-3\nby = ["a", "b"]\n[verify]\nseed = 2\nby = []\n'
    assert (parsed(text)["seed"], parsed(text)["by"]) == (1, ["a", "b"])
    assert {"seed": 2, "tol": 1e-3, "by": None}.items() <= parsed(text, "verify").items()
    assert parsed(text, "verify --seed 0")["seed"] == 0  # even when it repeats the default
    assert parsed(text, "run other.csv")["input"] == "other.csv"


@pytest.mark.parametrize(
    ("setting", "flag", "dropped"),
    [
        ('workers = 2\nmemory_limit = "1GB"', "--scheduler x", ["workers", "memory_limit"]),
        ('scheduler = "x"\ntls_cert = "c"', "--workers 2", ["scheduler", "tls_cert"]),
        ('scheduler = "x"', "--scheduler-file s.json", ["scheduler"]),
        ("slack = 0.1", "--bands 5", ["slack"]),
        ("slack = 0.1", "--distance kl", ["slack"]),
        ('distance = "kl"', "--penalty 1", ["distance"]),
        ('distance = "kl"', "--solver qp", ["distance"]),
        ('columns = ["a", "b"]', "--score a", ["columns"]),
        ('score = "a"', "--columns a,b", ["score"]),
        ('workers = 2\n[run]\nscheduler = "x"', "", ["workers"]),
    ],
)
def test_a_choice_displaces_its_rivals(parsed, setting, flag, dropped):
    arguments = parsed(JOB + setting, f"run {flag}")
    assert [arguments[name] for name in dropped] == [None] * len(dropped)


def test_no_other_command_takes_the_output_of_run(parsed):
    text = JOB + 'overwrite = true\nmethod = "rake"\nmodel = "m.json"\nlabel = "y"\n'
    with pytest.raises(click.MissingParameter, match=r"set output in job.toml, under \[apply\]"):
        parsed(text, "apply")
    arguments = parsed(text + '[fit]\nmethod = "bbq"\nparameters = {bins = 20}', "fit")
    assert (arguments["overwrite"], arguments["parameters"]) == (False, {"bins": 20})


def test_a_job_that_rakes_is_verified_as_one(cli, table):
    Path("job.toml").write_text(JOB + 'method = "rake"')
    assert cli("run --config job.toml").status == 0
    assert cli("verify --config job.toml").status == 0
    assert cli("verify --config job.toml --order strict").status == 1


def test_raking_and_relaxing_displace_each_other(parsed):
    assert parsed(JOB + 'method = "rake"', "run --bands 5")["method"] == "project"
    text = JOB + "bands = 5\ngap = 1e-3"
    assert {"bands": None, "gap": None}.items() <= parsed(text, "run --method rake").items()
    assert {"bands": 5, "gap": 1e-3}.items() <= parsed(text, "run --method project").items()


def test_a_distance_displaces_only_what_it_rules_out(parsed):
    found = parsed(JOB + 'bands = 5\nsolver = "dykstra"\nmomentum = false', "run --distance kl")
    assert (found["bands"], found["solver"], found["momentum"]) == (5, None, True)
    assert parsed(JOB + 'method = "rake"', "run --distance kl")["method"] == "project"
    assert parsed(JOB + "slack = 0.1", "run --distance euclidean")["slack"] == 0.1
    assert parsed(JOB + 'distance = "euclidean"', "run --slack 0.1")["distance"] == "euclidean"


@pytest.mark.parametrize("score", ["", 'score = "a"\ntargets = "share.csv"\n'])
def test_one_file_with_a_distance_serves_every_command(cli, table, score):
    table.assign(y=["1", "0"] * 30 if score else list("abcd") * 15).to_csv("in.csv", index=False)
    Path("share.csv").write_text("share\n0.3\n")
    job = JOB.replace('targets = "targets.csv"\n', score) if score else JOB
    Path("job.toml").write_text(
        f'{job}distance = "kl"\nbands = 5\non_flatten = "rake"\nlabel = "y"\nreport = "r.html"\n'
        '[fit]\nmethod = "isotonic"\nmodel = "m.json"\n[evaluate]\ninput = "out"\n'
        "[tradeoff]\ntry_slack = []\ntry_penalty = []\ntry_bands = [5]"
    )
    for command in ["run", "verify", "tradeoff", "evaluate"] + ["fit"] * (not score):
        outcome = cli(f"{command} --config job.toml")
        assert outcome.status == 0, outcome.err
    assert distcal.Summary.read("out/_summary.json").distance == "kl"


def test_a_path_from_python_may_start_at_home(table, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copy("in.csv", "~$in.csv")
    distcal.run("~$in.csv", "targets.csv", "~/out.csv")
    assert (Path("home/out.csv").exists(), Path("~").exists()) == (True, False)


def test_an_empty_list_tries_nothing(parsed):
    arguments = parsed(JOB + "[tradeoff]\ntry_slack = []\ntry_bands = [3, 5]", "tradeoff")
    assert [arguments[f"try_{name}"] for name in ("slack", "bands", "penalty")] == [
        [],
        [3, 5],
        None,
    ]


def test_labelled_rows_displace_the_model_of_fit_and_apply(parsed):
    text = JOB + 'model = "m.json"\n[estimate-targets]\nlabelled = "l.csv"\noutput = "t.csv"'
    assert parsed(text, "estimate-targets")["model"] is None


def test_a_choice_keeps_its_companions(parsed):
    assert parsed(JOB + 'workers = 2\nmemory_limit = "1GB"', "run --workers 3")["memory_limit"]
    assert read_job("job.toml", workers=3)["memory_limit"] == "1GB"
    assert read_job("job.toml", scheduler=None)["workers"] == 2
    assert not {"workers", "memory_limit"} & set(read_job("job.toml", scheduler="x"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('wieght = "w"', "no option 'wieght'. Did you mean 'weight'?"),
        ("no-momentum = true", "Did you mean 'momentum'?"),
        ("zzz = 1", "--help lists the options"),
        ('config = "other.toml"', "no option 'config'"),
        ("[verify]\nmax_iter = 1", "under [verify]: there is no option 'max_iter'"),
        ("[cluster]\nworkers = 1", "[cluster] is not a command"),
        ("max_iter = 1\nmax-iter = 2", "max_iter is set twice"),
        ("max_iter = 2.5", "max_iter must be a whole number"),
        ("workers = true", "workers must be a whole number"),
        ('gap = "0.1"', "gap must be a number"),
        ('overwrite = "no"', "overwrite must be true or false"),
        ('weight = ["w"]', "weight must be text"),
        ("scratch = 2026-01-01", "scratch must be text"),
        ("by = [[1]]", "by must be text in quotes, or a list"),
        ('ties = "loose"', "ties: 'loose' is not one of 'free'"),
        ("weight = w", "is not TOML in UTF-8: Invalid value (at line 4"),
        ('format_version = "1"', "format_version must be a whole number"),
        ("format_version = 999\nnovelty = 1", "Upgrade distcal"),
        pytest.param("by = " + "[\n" * 2000 + "]" * 2000, "8 levels", id="arrays"),
        pytest.param("by = " + "{a = " * 2000 + "1" + "}" * 2000, "8 levels", id="tables"),
        pytest.param("a." * 2000 + "a = 1", "line 4: a job file is limited", id="dotted key"),
        pytest.param("[" + "'=' . " * 2000 + "a]", "8 levels", id="dotted title"),
        pytest.param("seed = " + "1" * 5000, "100 characters", id="integer"),
        pytest.param("gap = 0x" + "f" * 400, "100 characters", id="float"),
        pytest.param("#" * 256_000, "over 256 kB", id="size"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(cli, text, complaint):
    Path("job.toml").write_text(JOB + text)
    outcome = cli("run --config job.toml")
    assert outcome.status == 2
    assert "job.toml" in outcome.err
    assert complaint in outcome.err


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_the_limits_leave_text_comments_and_long_lists_alone(parsed, quote):
    odd = "[{." * 20 + "x" * 200
    text = f"{JOB}weight = {quote}{odd}{quote} # {odd}\ncolumns = {[0.5] * 10_000}"
    arguments = parsed(text)
    assert (arguments["weight"], len(arguments["columns"])) == (odd, 10_000)


def test_what_is_missing_or_contradictory_is_refused(cli, table):
    assert "no job file to read at job.toml" in cli("run --config job.toml").err
    Path("job.toml").write_text('input = "in.csv"\ntargets = "targets.csv"')
    outcome = cli("run --config job.toml")
    assert (outcome.status, "Or set output in job.toml, under [run]" in outcome.err) == (2, True)
    Path("job.toml").write_text(JOB + 'workers = 1\nscheduler = "x"')
    assert "Choose one cluster" in cli("run --config job.toml").err
    with pytest.raises(distcal.InputError, match="not 'demo'"):
        read_job("job.toml", "demo")


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_stored_job_files_run(folder, tmp_path):
    job = shutil.copytree(folder, tmp_path / "job") / "job.toml"
    summary = distcal.run(**read_job(job))
    assert (summary.status, summary.options["max_iter"]) == ("converged", 5000)
    assert summary.strata
    assert distcal.verify(**read_job(job, "verify")).holds


def test_the_current_format_has_a_sample():
    assert f"format_version = {job_file.FORMAT_VERSION}\n" in (FORMATS[-1] / "job.toml").read_text()


WEIGHTS = '[weights]\ninput = "sample.csv"\nmargins = "margins.csv"\noutput = "weighted.csv"\n'


@pytest.mark.parametrize(
    ("text", "flags", "written"),
    [
        (JOB, "", "out"),
        (f"[run]\n{JOB}[verify]\ntol = 1e-8\n", "", "out"),
        (JOB.replace('output = "out"', ""), "--output other", "other"),
        (WEIGHTS, "", "weighted.csv"),
        (JOB + WEIGHTS, "", "out"),
        (JOB + WEIGHTS, "--command weights --output other", "other"),
    ],
)
def test_job_runs_what_the_file_is_for_and_is_safe_to_repeat(cli, table, text, flags, written):
    Path("job.toml").write_text(text)
    Path("sample.csv").write_text("sex\nf\nf\nm\n")
    Path("margins.csv").write_text("variable,level,total\nsex,f,50\nsex,m,50\n")
    assert cli(f"job job.toml {flags}").status == 0
    assert [name for name in ("out", "other", "weighted.csv") if Path(name).exists()] == [written]
    again = cli(f"job job.toml {flags}")
    assert (again.status, "Reused" in again.out) == (0, True)


def test_job_gives_the_command_s_status_and_asks_which_of_several(cli, table):
    Path("job.toml").write_text(JOB)
    assert cli("job job.toml --solver dykstra --max-iter 2").status == 3
    assert "--wieght" in cli("job job.toml --wieght w").err
    Path("job.toml").write_text(f'{WEIGHTS}[fit]\nlabel = "y"\n')
    refused = cli("job job.toml")
    assert (refused.status, "--command weights" in refused.err) == (2, True)
