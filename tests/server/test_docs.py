from pathlib import Path

from northbridge.chat.notations import reasoning_notations, tool_notations
from northbridge.server import limits

DOCS = Path(__file__).parents[2] / "docs"


def test_every_limit_is_stated():
    page = (DOCS / "limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            stated = f" {value:,}"
            if name.endswith("BYTES"):
                stated = f"{value // 2**30} GiB" if value >= 2**30 else f"{value // 1024} KiB"
            assert stated in page, name


def test_every_route_and_parser_is_in_the_reference(server):
    page = (DOCS / "api.md").read_text()
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in paths:
        assert path.replace("{model}", "{id}") + "`" in page
    page = (DOCS / "agents.md").read_text()
    for name in (*tool_notations(), *reasoning_notations()):
        assert f"`{name}`" in page
