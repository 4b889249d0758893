# Built from ops/csrc; its functions are in ops/csrc/python.
from typing import Any

def __getattr__(name: str) -> Any: ...
