"""The rules by which macOS finds a library's dependencies and symbols, applied to its files."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import lief

SYSTEM = ("/usr/lib/", "/System/")
lief.logging.disable()
_COMMAND = lief.MachO.LoadCommand.TYPE


class Image(NamedTuple):
    install_name: str | None
    needs: list[str]
    search: list[str]  # What @rpath stands for.
    oldest_macos: int
    defined: set[str]
    undefined: set[str]


@functools.cache
def read(path):
    file = lief.MachO.parse(str(path), config=lief.MachO.ParserConfig.quick)
    binary = file.at(0)

    def names(command):
        return [library.name for library in binary.libraries if library.command == command]

    def symbols(category):
        return {symbol.name for symbol in binary.symbols if symbol.category == category}

    return Image(
        next(iter(names(_COMMAND.ID_DYLIB)), None),
        names(_COMMAND.LOAD_DYLIB),
        [entry.path.replace("@loader_path", str(path.parent)) for entry in binary.rpaths],
        binary.build_version.minos[0],
        symbols(lief.MachO.Symbol.CATEGORY.EXTERNAL),
        symbols(lief.MachO.Symbol.CATEGORY.UNDEFINED),
    )


class Process:
    """The images that one process has loaded, on one major version of macOS."""

    def __init__(self, macos):
        self.macos, self.images, self.bound = macos, {}, 0

    def open(self, path, inherited=()):
        """As dlopen. Raises OSError where that would fail."""
        path = Path(os.path.normpath(path))
        if path in self.images:
            return self.images[path]
        image = read(path)
        if image.oldest_macos > self.macos:
            raise OSError(f"{path.name} is built for macOS {image.oldest_macos}")
        search = [*image.search, *inherited]
        needed = [self._find(n, search, path) for n in image.needs if not n.startswith(SYSTEM)]
        # The others are Python's and the system's, whose libraries are not at hand.
        wanted = {name for name in image.undefined if "mlx" in name or "jaccl" in name}
        if missing := wanted.difference(*(other.defined for other in needed)):
            raise OSError(f"symbols not found for {path.name}: {', '.join(sorted(missing))}")
        self.bound += len(wanted)
        self.images[path] = image
        return image

    def _find(self, name, search, client):
        for image in self.images.values():
            if image.install_name == name:
                return image
        for folder in search:
            path = Path(os.path.normpath(name.replace("@rpath", folder)))
            if path.is_file():
                return self.open(path, search)
        raise OSError(f"library not loaded: {name}, referenced from {client.name}")
