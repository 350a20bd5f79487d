"""Makes a package that is installed look as if it were not."""

import importlib.abc


class Absent(importlib.abc.MetaPathFinder):
    """Put it first in `sys.meta_path`."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, path, target=None):
        if name == self.package:
            raise ModuleNotFoundError(f"These checks run without {name}.", name=name)
