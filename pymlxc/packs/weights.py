"""Read a model's tensors one at a time, from a safetensors file, from shards or from GGUF."""

from pathlib import Path

from pymlxc import core as mx
from pymlxc.common.records import StrPath
from pymlxc.core.tensorfile import TensorFile, TensorSpec
from pymlxc.packs import layout
from pymlxc.packs.gguf_model.tensors import GGUFTensors


class PackWeights:
    """The tensors of a model folder or GGUF file, by name. Opening reads only the headers."""

    def __init__(self, root: StrPath) -> None:
        self.root = Path(root)
        self.gguf = GGUFTensors(self.root) if self.root.is_file() else None
        self.files: list[Path] = [self.root] if self.gguf else layout.weight_files(self.root)
        if not self.files:
            raise FileNotFoundError(
                f"{self.root} holds {layout.describe_missing_weights(self.root)}"
            )
        self.specs: dict[str, TensorSpec] = {}
        self.file_of: dict[str, Path] = {}
        self._readers = {path: self.gguf or TensorFile(path, takes_fp8=True) for path in self.files}
        self.fp8 = {name for reader in self._readers.values() for name in reader.fp8}
        for path, reader in self._readers.items():
            if repeated := [name for name in reader.specs if name in self.specs]:
                first = self.file_of[repeated[0]]
                raise ValueError(f"{first} and {path.name} both hold {layout.listed(repeated)}")
            self.specs.update(reader.specs)
            self.file_of.update(dict.fromkeys(reader.specs, path))
        if len(self.files) > 1 and (self.root / layout.INDEX_FILE).exists():
            missing = [name for name in layout.read_index(self.root) if name not in self.specs]
            if missing:
                raise ValueError(f"the shards in {self.root} lack {layout.listed(missing)}")

    def read(self, name: str) -> mx.Array:
        """Read and evaluate one tensor. Nothing keeps it but the caller."""
        if name not in self.file_of:
            raise ValueError(f"the model at {self.root} has no tensor {name}")
        return self._readers[self.file_of[name]].read(name)
