"""A wheel and a git URL each install, and serve from outside the checkout on the CPU's kernels."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.serving import USER, Served
from tests.support.tiny import tiny_model

ROOT = Path(__file__).parents[1]


@pytest.mark.vendors
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves(source, tmp_path, monkeypatch):
    target = f"git+file://{ROOT}"
    if source == "wheel":
        # This builds from the source archive, so it shows that nothing is missing there either.
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path / "dist", ROOT], check=True)
        (target,) = (tmp_path / "dist").glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", target], check=True)
    # Dependencies are borrowed. A folder named in a .pth file does not bring its editable installs.
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    model = tiny_model("llama", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(python))
    program = "import northbridge_cpu; print(northbridge_cpu.__file__)"
    assert subprocess.check_output([python, "-c", program], text=True).startswith(str(site))
    with Served(tmp_path / "log", model) as server:
        chat = server.ready().openai.chat.completions
        reply = chat.create(model=str(model), messages=USER, max_tokens=3, temperature=0)
        assert reply.usage.completion_tokens == 3
        assert "on cpu" in server.output and "reference" not in server.output
