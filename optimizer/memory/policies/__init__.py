"""The policies that decide which tensors share memory. Each is a module with a function `choose_views`."""

from importlib import import_module

from optimizer.graph import Model
from optimizer.memory.views import Views
from optimizer.targets import Memory


def find_views(model: Model, memory: Memory, state: tuple[tuple[str, str], ...] = ()) -> Views:
    views = Views(model, memory, state)
    import_module(f"{__name__}.{memory.policy}").choose_views(views)
    return views
