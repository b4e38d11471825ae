"""The commands with the real planner, engine and server behind them."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from northbridge.cli.bench import started_server
from northbridge.cli.main import main
from tests.support.tiny import tiny_model

DEPLOYMENTS = Path(__file__).parents[1] / "data" / "deployments"
CARDS = {
    "phi-4": "A10G",
    "gemma-4-26B-A4B-it-NVFP4": "RTX PRO 4000",
    "GLM-4-32B-0414": "H100",
    "Qwen2.5-Coder-7B-Instruct": "A770",
    "gemma-4-12B-it": "A40",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_model("llama", tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize(
    ("name", "ranks"), list(zip(CARDS, [4, 2, 2, 4, 1], strict=True)), ids=list(CARDS)
)
def test_deployments_plan_as_typed(name, ranks, tmp_path, monkeypatch, capsys):
    words = shlex.split((DEPLOYMENTS / name / "flags.txt").read_text())
    # A folder under the model's name stands in for the hub.
    for word in {word for word in words if word.endswith(f"/{name}")}:
        (tmp_path / word).parent.mkdir(exist_ok=True)
        (tmp_path / word).symlink_to(DEPLOYMENTS / name)
    monkeypatch.chdir(tmp_path)
    code = main(["plan", *words, "--hardware", CARDS[name], "--json"])
    output = capsys.readouterr()
    assert code == 0, output.err
    plan = json.loads(output.out)
    assert len(plan["ranks"]) == ranks
    if "--max-model-len" in words:
        assert plan["max_model_len"] == int(words[words.index("--max-model-len") + 1])
    for rank in plan["ranks"]:
        assert min(rank["weight_bytes"], rank["kv_bytes"], rank["activation_bytes"]) > 0


def test_a_refused_plan_exits_2(model, capsys):
    assert main(["plan", model, "--max-model-len", "100M", "--json"]) == 2
    output = capsys.readouterr()
    assert "--max-model-len" in output.err and len(output.err.splitlines()) <= 25
    assert json.loads(output.out)["problems"][0] in output.err


def test_plan_needs_no_server_library(model):
    script = (
        "import runpy, sys; sys.modules.update(fastapi=None, pydantic=None, uvicorn=None); "
        "runpy.run_module('northbridge', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "plan", model, "--device", "reference", "--port", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "reference" in done.stdout


def test_a_busy_port_is_a_few_lines(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "northbridge", "serve", model, "--port", port]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert port in done.stderr and len(done.stderr.splitlines()) <= 4


def test_chat_prints_what_the_api_answers(model, capsys):
    with started_server([model, "--device", "reference", "--api-key", "k"], "k") as client:
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        reply = client.call("/v1/chat/completions", {**body, "max_tokens": 8, "temperature": 0})
        words = ["--url", client.url, "--api-key", "k", "--max-tokens", "8", "--temperature", "0"]
        assert main(["chat", *words, "-q", "hi"]) == 0
    assert capsys.readouterr().out == reply["choices"][0]["message"]["content"] + "\n"


def test_bench_starts_and_stops_a_server(model, capsys):
    before = set(psutil.Process().children(recursive=True))
    sizes = ["--clients", "2", "--prompt-tokens", "8", "--output-tokens", "8", "--runs", "1"]
    assert main(["bench", model, "--device", "reference", *sizes, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)["custom"]
    assert result["tokens_per_second"] > 0 and result["time_to_first_token_ms"] > 0
    assert set(psutil.Process().children(recursive=True)) <= before
