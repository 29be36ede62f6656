"""Regression on correlated predictors: identify the dependencies, fit every remedy exactly, and advise by goal."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from collinea.api import *  # noqa: F403
else:
    # Names load on first use, so that `collinea --help` imports no numerical library.

    def __getattr__(name):
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        api = import_module("collinea.api")
        globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'collinea' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*import_module("collinea.api").__all__, "__version__"]
