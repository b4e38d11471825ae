"""`northbridge run-batch`, on the engine that the server's tests share."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from northbridge.cli import batch_files
from northbridge.cli.main import main
from northbridge.cli.parser import UsageError
from tests.support.serving import USER, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 4}


def line(custom_id, url=TEXT, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": GREEDY | body}
    return json.dumps(request, ensure_ascii=False)


def results(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@pytest.fixture
def run(engine, model, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "close", lambda: None)
    start = mock.Mock(return_value=engine)
    monkeypatch.setattr("northbridge.engine.engine.Engine", start)

    def run(*lines):
        (tmp_path / "in").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        return main(
            ["run-batch", "-i", f"{tmp_path}/in", "-o", str(run.out), "--model", str(model)]
        )

    run.out, run.start = tmp_path / "out", start
    return run


def test_answers_are_the_servers_and_a_bad_line_fails_alone(run, server, capsys):
    bad = {
        "{not json": "not valid JSON",
        "[1]": "not a JSON object",
        line("a", prompt="again"): "Line 1 has the same custom_id",
        line(7, prompt="a"): "custom_id must be a string",
        line("c", "/v1/audio/speech"): "url must be one of",
        line("d", prompt="a", stream=True): "cannot stream",
        line("e", prompt="a", top_p=9): "top_p must be",
        line("f", prompt="a", model="other"): "'other' does not exist",
        line("g", prompt="\udcff"): "not UTF-8",
    }
    assert run(line("a", prompt="é\u2028"), *bad, "", line("b", CHAT, messages=USER)) == 0
    found = results(run.out)
    answered = {r["custom_id"]: r["response"]["body"]["choices"] for r in found if not r["error"]}
    assert answered == {
        "a": server.post(TEXT, prompt="é\u2028", **GREEDY)["choices"],
        "b": server.post(CHAT, messages=USER, **GREEDY)["choices"],
    }
    messages = [r["error"]["message"] for r in found if r["error"]]
    for number, words in enumerate(bad.values(), 2):
        (message,) = [each for each in messages if each.startswith(f"Line {number}: ")]
        assert words in message
    shown = capsys.readouterr().err
    assert "11/11" in shown and "9 of 11 requests failed" in shown


def test_a_rerun_keeps_answers_and_does_the_rest(run):
    good = [line(name, prompt=name) for name in "abc"]
    run(*good, line("d", prompt=""))
    answered = [text for text in run.out.read_text().splitlines() if '"error": null' in text]
    failed = [text for text in run.out.read_text().splitlines() if text not in answered]
    run.out.write_text("\n".join([answered[0], *failed, answered[1], answered[2][:50]]))
    assert run(*good, line("d", prompt="mended")) == 0
    assert run.out.read_text().splitlines()[:2] == answered[:2]
    assert sorted(r["custom_id"] for r in results(run.out) if not r["error"]) == list("abcd")
    assert len(results(run.out)) == 4

    before = run.out.read_text()
    run.start.reset_mock()
    assert run(*good, line("d", prompt="mended")) == 0
    assert run.out.read_text() == before and not run.start.called


@pytest.mark.parametrize("content", ["another batch", "notes", "the input"])
def test_a_file_that_is_not_this_batchs_is_left_alone(run, capsys, content):
    run(line("a", prompt="one"))
    others = {"notes": "notes", "the input": line("a", prompt="two")}
    before = others.get(content, run.out.read_text())
    run.out.write_text(before)
    assert run(line("a", prompt="two")) == 2
    assert "cannot be resumed" in capsys.readouterr().err and run.out.read_text() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = f"{line('a', prompt='é')}\n\n {line('b', prompt='b')} \n"
    (tmp_path / "plain").write_text(text, "utf-8")
    (tmp_path / "saved").write_text(text, encoding, newline=newline)
    plain, saved = (batch_files.read_requests(f"{tmp_path}/{n}", "m") for n in ("plain", "saved"))
    assert saved == plain and [each.problem for each in plain] == [None, None]


def test_a_file_with_no_request_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "in").write_text(json.dumps([json.loads(line("a"))], indent=2))
    with pytest.raises(UsageError, match=r"holds no request\. Line 1: It is not valid JSON"):
        batch_files.read_requests(f"{tmp_path}/in", "m")


def test_results_are_there_while_it_runs_and_survive_a_kill(run, model, tmp_path):
    lines = [line(str(i), prompt="a", max_tokens=2 + 6 * i, ignore_eos=True) for i in range(24)]
    (tmp_path / "in").write_text("\n".join(lines))
    command = [sys.executable, "-m", "northbridge", "run-batch", "-i", "in", "-o", "out"]
    command += ["--model", model, "--max-num-seqs", "1"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        wait_until(lambda: run.out.exists() and run.out.read_text().count("\n"), 500)
        process.kill()
    first = run.out.read_text()
    assert first.count("\n") < 24
    assert run(*lines) == 0 and run.out.read_text().startswith(first)
    assert sorted(int(r["custom_id"]) for r in results(run.out)) == list(range(24))


def test_a_model_that_generates_refuses_to_embed_or_score(run):
    pair = {"query": "a", "documents": ["b"], "queries": "a"}
    lines = [line(url, url, input="a", **pair) for url in ("/v1/embeddings", "/score", "/rerank")]
    assert run(*lines) == 1
    for result in results(run.out):
        assert result["response"]["status_code"] == 400
        assert "--runner pooling" in result["error"]["message"]
