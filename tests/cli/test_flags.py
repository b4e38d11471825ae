import argparse
import dataclasses
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from northbridge.cli import flags
from northbridge.cli.main import COMMANDS, main, parser_for
from northbridge.config import EngineConfig, vllm
from northbridge.config.options import flag
from northbridge.errors import NorthbridgeError
from northbridge.server.settings import ServerConfig

ROOT = Path(__file__).parents[2]
PARSER = parser_for("serve")

# Each deployment's engine settings, server settings, and the flag that gets a notice.
DEPLOYMENTS = {
    "phi-4": (
        EngineConfig(model="microsoft/phi-4", max_model_len=16000, tensor_parallel_size=4),
        ServerConfig(),
        "--disable-log-requests",
    ),
    "gemma-4-26B-A4B-it-NVFP4": (
        EngineConfig(
            model="RedHatAI/gemma-4-26B-A4B-it-NVFP4",
            max_model_len=190000,
            max_num_batched_tokens=4096,
            tensor_parallel_size=2,
            gpu_memory_utilization=0.95,
        ),
        ServerConfig(reasoning_parser="gemma4", tool_call_parser="gemma4"),
        None,
    ),
    "GLM-4-32B-0414": (
        EngineConfig(
            model="./GLM-4-32B-0414",
            trust_remote_code=True,
            max_model_len=32768,
            tensor_parallel_size=2,
            gpu_memory_utilization=0.8,
        ),
        ServerConfig(served_model_name=("glm4",), tool_call_parser="pythonic"),
        None,
    ),
    "Qwen2.5-Coder-7B-Instruct": (
        EngineConfig(
            model="./Qwen2.5-Coder-7B-Instruct",
            trust_remote_code=True,
            block_size=8,
            gpu_memory_utilization=0.95,
            device="xpu",
            dtype="float16",
            enforce_eager=True,
            load_in_low_bit="fp8",
            max_model_len=8192,
            max_num_batched_tokens=8192,
            max_num_seqs=256,
            tensor_parallel_size=4,
            distributed_executor_backend="ray",
        ),
        ServerConfig(served_model_name=("Qwen/Qwen2.5-Coder-7B-Instruct",), port=80),
        "--disable-async-output-proc",
    ),
    "gemma-4-12B-it": (
        EngineConfig(model="google/gemma-4-12B-it", kv_cache_dtype="int4_per_token_head"),
        ServerConfig(),
        None,
    ),
}


def parse(line):
    words = shlex.split(line) if isinstance(line, str) else line
    return flags.configs(flags.given_settings(PARSER.parse_args(words)))


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_deployments_parse_as_typed(name, caplog):
    engine, server, noticed = DEPLOYMENTS[name]
    line = (ROOT / "tests/data/deployments" / name / "flags.txt").read_text()
    assert parse(line) == (engine, server)
    assert [noticed in message for message in caplog.messages] == ([True] if noticed else [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--model=m --max_model-len=32K -q fp8", {"max_model_len": 32768, "quantization": "fp8"}),
        ("m -qfp8", {"quantization": "fp8"}),
        ("m -quantization fp8", {"quantization": "fp8"}),
        ("m --model m --max-model-len -1", {}),
        ("m -tp 2 --tensor_parallel_size 4", {"tensor_parallel_size": 4}),
        ("m --tensor-parallel 2", {"tensor_parallel_size": 2}),
        ("m --no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching=False", {"enable_prefix_caching": False}),
        ("m --trust-remote-code --no-trust-remote-code", {}),
        ("m --tokenizer=a_b/c_d.e", {"tokenizer": "a_b/c_d.e"}),
        ("--disable-log-requests m", {}),
        ("--swap-space 4 m -O3 -dp 1 --no-enable-lora -cc.mode=3", {}),
        ("m --cudagraph-capture-sizes 1 2 4 --seed 1", {"seed": 1}),
        ("m --structured-outputs-config.backend xgrammar", {}),
        ("m --exclude-backends a --exclude-backends b c", {"exclude_backends": ("a", "b", "c")}),
        (
            """m --hf-overrides '{"a": 1}' --hf_overrides.b_c.d 2k --hf-overrides.e+=x,y""",
            {"hf_overrides": {"a": 1, "b_c": {"d": 2000}, "e": ["x", "y"]}},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse(line)[0] == EngineConfig(model="m", **expected)


def test_a_short_flag_may_have_its_value_attached():
    args = parser_for("conformance").parse_args(["-kdoubling", "-kgated_activation.x=y", "-v"])
    assert (args.only, args.verbose) == (["doubling", "gated_activation.x=y"], True)
    assert parser_for("chat").parse_args(["-qHello"]).quick == "Hello"


def test_argparse_still_keeps_a_table_of_flags():
    """`FlagParser.actions_by_flag` reads it."""
    parser = argparse.ArgumentParser(add_help=False)
    action = parser.add_argument_group("Group").add_argument("--long", "-l")
    table = getattr(parser, "_option_string_actions", None)
    assert table == {"--long": action, "-l": action}, "argparse has changed _option_string_actions"


def test_lists_as_words_or_json():
    _, server = parse("""m --api-key a b --allowed-origins '["https://a.example", "b"]'""")
    assert server.api_key == ("a", "b")
    assert server.allowed_origins == ("https://a.example", "b")


def test_a_conflicting_repeat_is_noticed_without_its_value(caplog):
    assert parse("m --api-key first-key --api-key second-key")[1].api_key == ("second-key",)
    assert caplog.messages == ["--api-key is given more than once; the last one counts."]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size?"),
        ("serve m --prot 80", "Did you mean --port?"),
        ("serve m --no-enable-prefx-caching", "Did you mean --no-enable-prefix-caching?"),
        ("serve m --lora-modules a=b c=d", "needs --enable-lora"),
        ("serve m -ep --enable-eplb", "experts are never moved"),
        ("serve m -dp 2 --headless", "one server runs all the replicas"),
        ("plan m --speculative-config.method eagle3", "needs a model for the method eagle3"),
        ("serve m --tool-call-parser hermez", "Did you mean hermes?"),
        ("serve m --port 70000", "--port must be"),
        ("serve m --api-key ''", "--api-key is empty"),
        ("serve m --max-model-len", "expected one argument"),
        ("serve a --model b", "Two models"),
        ("serve", "No model"),
        ("serve m --config absent.yaml", "absent.yaml: No such file"),
        ("serv m", "Did you mean serve?"),
        ("chat --sytem-prompt x", "Did you mean --system-prompt?"),
        ("bench --runs 0", "at least 1"),
        ("bench -tp 2", "already running"),
    ],
)
def test_a_bad_line_exits_2_in_a_few_lines(line, words, capsys):
    assert main(shlex.split(line)) == 2
    output = capsys.readouterr()
    assert words in output.err and len(output.err.splitlines()) <= 3 and not output.out


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([f for f in PARSER.flags if f not in ("-h", "--help", "--config")])
        | st.sampled_from([flag(name) for name in vllm.NAMES if name != "hf_token"])
        | st.sampled_from(["1", "-1", "", "{", "[1", "--", "-", "--no-x", "--seed.a", "-O", "-x.="])
        | st.text(max_size=4).filter(lambda word: not word.startswith("-")),
        max_size=5,
    )
)
def test_any_line_is_read_or_explained(words):
    try:
        engine, _ = parse(["--model", "m", *words])
    except NorthbridgeError as error:
        assert 1 <= len(str(error).splitlines()) <= 25
    else:
        assert engine.model == "m" or "--model" in words


YAML = """\
# A comment: é
model: some/model
tensor-parallel-size: 4
max_model_len: 32K
device-memory-utilization: 0.5
revision: 0123
trust-remote-code: true
no-enable-prefix-caching: true
enforce-eager: no
quantization: null
served-model-name: [1.10, other]
hf-overrides:
  rope_scaling: {factor: 4.0}
  rope_theta: 1e6
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_file(tmp_path, encoding, newline):
    path = tmp_path / "serve.yaml"
    path.write_text(YAML, encoding=encoding, newline=newline)
    engine, server = parse(["--config", str(path)])
    assert engine == EngineConfig(
        model="some/model",
        tensor_parallel_size=4,
        max_model_len=32768,
        gpu_memory_utilization=0.5,
        revision="0123",
        trust_remote_code=True,
        enable_prefix_caching=False,
        hf_overrides={"rope_scaling": {"factor": 4.0}, "rope_theta": 1e6},
    )
    assert server.served_model_name == ("1.10", "other")


def test_the_command_line_beats_the_file_wherever_it_stands(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(YAML)
    line = f"m -tp 1 --no-trust-remote-code --config {path} --gpu-memory-utilization 0.7"
    engine, _ = parse(line)
    assert (engine.model, engine.tensor_parallel_size, engine.trust_remote_code) == ("m", 1, False)
    assert (engine.gpu_memory_utilization, engine.max_model_len) == (0.7, 32768)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"- a\n- b\n", "does not map flags"),
        (b"seed: 1\nport: [1\n", "line 3"),
        (b"max-model-len: 1\nmax_model_len: 2\n", "lines 1 and 2"),
        (b"max-modle-len: 1\n", "Did you mean --max-model-len?"),
        (b"enable-eplb: true\n", "experts are never moved"),
        (b"seed:\xc2\xa01\nport: 1\n", "no-break spaces"),
        ("seed:\xa01\nport: 1\n".encode("utf-16"), "no-break spaces"),
        (b"seed: 1\x1a\n", "control characters"),
        (b"api-key:\n", "--api-key is empty"),
        (b"model: caf\xe9\n", "UTF-8"),
        (b"seed: !!python/name:os.getcwd\n", "not valid YAML"),
    ],
)
def test_a_bad_config_file(tmp_path, capsys, content, words):
    path = tmp_path / "serve.yaml"
    path.write_bytes(content)
    assert main(["serve", "m", "--config", str(path)]) == 2
    assert words in capsys.readouterr().err


def test_help_is_grouped_and_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from northbridge.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print({{"torch", "transformers", "fastapi", "pydantic"}} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout.endswith("set()\n"), output.stderr
    for title in ("Model", "Scheduling", "Parallelism and recovery", "HTTP", "Access"):
        assert f"\n{title}:\n" in output.stdout


def test_the_manual_names_every_setting_and_no_other():
    manual = (ROOT / "docs/cli.md").read_text() + (ROOT / "docs/from-vllm.md").read_text()
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+[a-z0-9]\b(?!_)", manual))
    fields = [*dataclasses.fields(EngineConfig), *dataclasses.fields(ServerConfig)]
    assert {flag(field.name) for field in fields} <= named
    real = {name for command in ("plan", "chat", "bench") for name in parser_for(command).flags}
    examples = {"--tensor-parallel", "--max-modle-len", "--version"}
    assert named <= real | set(map(flag, vllm.NAMES)) | examples


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n"])
def test_a_key_in_the_environment_is_read_without_its_line_ending(monkeypatch, ending):
    monkeypatch.setenv("NORTHBRIDGE_API_KEY", "secret" + ending)
    _, server = flags.configs({"model": "m"})
    assert server.api_key == ("secret",)


def test_a_blank_key_in_the_environment_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("NORTHBRIDGE_API_KEY", "\n")
    with pytest.raises(NorthbridgeError, match="is blank"):
        flags.configs({"model": "m"})
