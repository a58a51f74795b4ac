"""Which LoRA adapter is in which of the engine's slots. It changes only in the event loop's thread."""

from collections.abc import Collection, Iterable

from llmc.runtime.deploy.adapters import Adapter
from llmc.runtime.messages.request import AdapterRef, RequestError


class Adapters:
    def __init__(self, first: Iterable[Adapter], slots: int) -> None:
        """The engine loads the `first` by itself, into the slots from 0 on."""
        self.slots = slots
        self._refs = {adapter.name: _ref(slot, adapter) for slot, adapter in enumerate(first)}

    def __contains__(self, name: object) -> bool:
        return name in self._refs

    @property
    def names(self) -> list[str]:
        return list(self._refs)

    def find(self, name: str) -> AdapterRef:
        if name not in self._refs:
            message = f"There is no adapter {name[:100]!r}. Those loaded are {self.names}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return self._refs[name]

    def check_new(self, name: str) -> None:
        if name in self._refs:
            raise RequestError(f"The adapter {name!r} is loaded already. Unload it first.", "lora_name")
        if len(self._refs) >= self.slots:
            raise RequestError(f"All {self.slots} slots for adapters are taken. Unload one, or raise max_loras.")

    def add(self, adapter: Adapter, in_use: Collection[int], replace: bool = False) -> int:
        """Gives its slot. Requests still use those `in_use`, even where their adapter has been removed."""
        if not (replace and adapter.name in self._refs):
            self.check_new(adapter.name)
        taken = {ref.slot for name, ref in self._refs.items() if name != adapter.name}
        if not (free := set(range(self.slots)) - taken - set(in_use)):
            message = (
                "Every slot that it could take has an adapter that requests still use. Retry once they have ended."
            )
            raise RequestError(message, status=409)
        self._refs[adapter.name] = _ref(min(free), adapter)
        return min(free)

    def remove(self, name: str) -> None:
        self.find(name)
        del self._refs[name]


def _ref(slot: int, adapter: Adapter) -> AdapterRef:
    return AdapterRef(slot, adapter.folder.name.encode())
