"""The adapters that requests may name. They are held in the front process, whole."""

import hashlib
import threading
from dataclasses import dataclass, field

from northbridge.config.adapters import named_adapters
from northbridge.errors import NorthbridgeError, RequestError
from northbridge.planning.adapters import fit_adapter
from northbridge.planning.plan import Plan
from northbridge.planning.problems import one_line


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter for `LLM`. It is read from `lora_path` when it is first used."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    path: str
    data: bytes = field(repr=False)
    digest: bytes
    """Of `data`. Slots and the prefix cache go by this, since a name may be used again."""


class Adapters:
    """Any thread may use it. A request keeps its adapter, even if that is unloaded meanwhile."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._changing = threading.Lock()
        self._by_name: dict[str, Adapter] = {}
        for name, path in named_adapters(plan.config.lora_modules).items():
            self.load(name, path)

    def all(self) -> list[Adapter]:
        return list(self._by_name.copy().values())

    def find(self, name: str) -> Adapter | None:
        return self._by_name.get(name)

    def load(self, name: str, path: str, *, replace: bool = False) -> Adapter:
        """Reads and checks it, which is slow. Raises RequestError."""
        if not self._plan.config.enable_lora:
            raise RequestError("An adapter needs --enable-lora, or enable_lora=True.", "lora_name")
        with self._changing:
            if name in self._by_name and not replace:
                cause = f"There is an adapter named {name!r} already."
                raise RequestError(f"{cause} Unload it, or choose another name.", "lora_name")
            try:
                data = fit_adapter(self._plan, path)
            except NorthbridgeError as error:
                raise RequestError(one_line(error), "lora_path") from None
            self._by_name[name] = Adapter(name, path, data, hashlib.sha256(data).digest())
            return self._by_name[name]

    def unload(self, name: str) -> bool:
        """Whether there was one of that name."""
        return self._by_name.pop(name, None) is not None

    def for_request(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError("lora_request must be a LoRARequest.", "lora_request")
        known, path = self.find(request.lora_name), str(request.lora_path)
        if known and path in ("", known.path):
            return known
        if not path:
            raise RequestError(f"The adapter {request.lora_name!r} needs a lora_path.", "lora_path")
        return self.load(request.lora_name, path, replace=True)
