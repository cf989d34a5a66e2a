"""The policies that decide which tensors share memory. Each is a module with a function `choose_views`."""

from importlib import import_module

from optimizer.graph import Model
from optimizer.memory.lifetimes import Orders
from optimizer.memory.views import Views
from optimizer.targets import Target


def find_views(model: Model, target: Target, orders: Orders | None = None) -> Views:
    views = Views(model, target, orders)
    import_module(f"{__name__}.{target.memory.policy}").choose_views(views)
    return views
