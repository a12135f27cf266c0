"""Python runs this in every process on the null GPU. It applies each of `supplies.AFTER_IMPORT` when its time comes."""

import sys
from importlib.machinery import PathFinder

from tests.null_gpu.supplies import AFTER_IMPORT


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in AFTER_IMPORT or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), AFTER_IMPORT[name](module))
        return spec


sys.meta_path.insert(0, Finder)
