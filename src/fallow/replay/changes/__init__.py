"""The changes that Fallow can try on a scenario. Each module's subclass of `Change` registers itself."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
