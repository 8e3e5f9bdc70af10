"""Reads a pickle that may hold data of the named classes alone. Any other name in one could run code."""

import pickle
from collections.abc import Collection
from typing import IO, Any

from support.errors import UserError


class DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], allowed: Collection[str]) -> None:
        super().__init__(file)
        self.allowed, self.name = allowed, file.name

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed:
            raise UserError(f"{self.name} is not what onebee writes there: it would run {module}.{name}. Remove it.")
        return super().find_class(module, name)
