"""Every command that writes a report or a model, with its files at URLs that hold secrets."""

from pathlib import Path

from werkzeug import Request, Response
from werkzeug.utils import send_file

from tests import samples, stores

SECRETS = ["hunter2-password", "signature-1234"]


def test_reports_and_models_are_written_to_s3_and_hold_no_secret(cli, table, tmp_path):
    @Request.application
    def site(request):
        if [request.authorization.password, request.args["sig"]] != SECRETS:
            return Response(status=401)
        return send_file(tmp_path / request.path[1:], request.environ)

    table["truth"] = table.filter(like="p_").idxmax(axis=1).str[2:].mask(table.index < 15, "a")
    table.loc[3, "p_a"] = None
    samples.write_targets(Path("targets.csv"), table.dropna().filter(like="p_").mean())
    # The note on a title names its table, and so puts the URL in the records.
    Path("in.csv").write_text("A title\n" + table.to_csv(index=False))
    with stores.serving(site) as host, stores.local_s3() as s3:
        s3.fs.mkdir("bucket")
        url = f"http://user:{SECRETS[0]}@{host}/{{}}?sig={SECRETS[1]}".format
        read, at = f"{url('in.csv')} --on-bad-row skip", "s3://bucket"
        job = f"{read} --targets {url('targets.csv')} --label truth"
        run = f"run {job} --output {at}/out.csv --report {at}/run.html --reuse"
        outcomes = [cli(run)]
        s3.fs.get("bucket/out.csv", "out.csv")
        s3.mend()
        outcomes.append(cli(run))
        assert s3.writes == []
        outcomes += map(
            cli,
            [
                f"evaluate {job} {url('out.csv')} --output {at}/e.json --report {at}/e.html",
                f"tradeoff {job} --try-bands none --try-slack none --try-penalty none "
                f"--output {at}/t.csv --report {at}/t.html",
                f"fit {read} --label truth --method temperature --model {at}/m.json",
                f"apply {read} --model {at}/m.json --output {at}/applied.csv",
            ],
        )
        assert [outcome.status for outcome in outcomes] == [0] * 6, outcomes
        stored = {Path(key).name: s3.fs.cat(key).decode() for key in s3.fs.find("bucket")}

    for name in "run.html", "e.html", "t.html", "m.json", "applied.csv.summary.json":
        assert f"http://user:***@{host}/in.csv?***" in stored[name]
    records = "".join([*stored.values(), *map(str, outcomes)])
    assert not [word for word in (*SECRETS, stores.SECRET_KEY, stores.TOKEN) if word in records]
