import json

import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a.weight": (700, 500), "a.bias": (700,), "b.weight": (300, 1100), "c": (3, 10, 14)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


@pytest.fixture
def sharded(tmp_path, tensors):
    """A folder with a config, two shards and their index."""
    folder = tmp_path / "model"
    folder.mkdir()
    files = {name: f"model-0000{1 + (name[0] != 'a')}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder
