"""--config FILE.yaml: flags as a mapping, in the layout that vLLM reads."""

from pathlib import Path
from typing import Any

import yaml

from northbridge.cli.parser import UsageError

_LAYOUT = "Write one flag on each line, as in `max-model-len: 32k`."


def read_config_file(path: str) -> dict[str, Any]:
    try:
        # Given bytes, PyYAML finds the encoding by itself: UTF-8, or UTF-16 with its mark.
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} does not map flags to values.", _LAYOUT)
        _refuse_repeats(root, path)
        loader.flatten_mapping(root)
        return {_name(key): _value(loader, value) for key, value in root.value}
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}.", _LAYOUT) from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {error}.", _LAYOUT) from None


def _name(key: yaml.Node) -> str:
    return str(key.value).strip().lstrip("-").replace("-", "_")


def _refuse_repeats(root: yaml.MappingNode, path: str) -> None:
    seen: dict[str, yaml.Node] = {}
    for key, value in root.value:
        earlier = seen.setdefault(_name(key), value)
        if yaml.serialize(earlier) != yaml.serialize(value):
            lines = f"lines {earlier.start_mark.line + 1} and {key.start_mark.line + 1}"
            raise UsageError(f"{path} sets {key.value} twice, on {lines}.", "Keep one.")


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """Scalars stay text, as on a command line: YAML would make 83 of the revision 0123."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.tag.rpartition(":")[2] in _PLAIN_TAGS:
        return node.value
    return loader.construct_object(node, deep=True)


_PLAIN_TAGS = ("str", "int", "float", "bool", "timestamp")
