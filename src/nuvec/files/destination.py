"""A receiving rank's path, and what has to change there."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from nuvec.files.manifest import Manifest, joined
from nuvec.files.places import folded
from nuvec.files.staging import staging_names


class Destination:
    """A rank's path, as the folder `base` and `names` within it, one for each file."""

    def __init__(self, path: bytes, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.base, self.names = path, [file.name for file in manifest.files]
        if not manifest.folders:
            self.base, name = os.path.split(path)
            self.names = [name]
        self.parents = [os.path.dirname(name) for name in self.names]
        self.all_names = [*manifest.folders[1:], *self.names]

    def path_of(self, file: int) -> bytes:
        return joined(self.base, self.names[file])

    def staging_names(self, folder: bytes) -> Iterator[bytes]:
        """Names for a staging folder in `folder` that neither this disk nor the root's has used."""
        key = folder if self.manifest.folders else self.names[0]
        taken = {folded(name) for name in self.all_names if b".nuvec" in name.lower()}
        for name in staging_names(joined(self.base, folder), key):
            if folded(joined(folder, name)) not in taken:
                yield name


@dataclass(frozen=True)
class Changes:
    """Files are given by their place in the manifest, and a blob is what `Manifest.blob` gives."""

    above: list[bytes]  # the paths of the folders to make down to `base`, the deepest first
    folders: list[bytes]  # to make, each after its parent
    files: dict[int, list[int]]  # to write, by blob
    origins: dict[int, int]  # for some of those blobs, a file here that has the data already
    modes: list[int]  # files that are right but for the executable bit
    mounts: dict[bytes, bytes]  # for each folder, the highest on the same mount, up to `base`

    def __bool__(self) -> bool:
        return bool(self.folders or self.files or self.modes)
