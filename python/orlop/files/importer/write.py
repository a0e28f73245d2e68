"""Writes the GGUF file of an import, holding one piece of one tensor at a time."""

import errno
import math
from pathlib import Path

import gguf
import numpy as np

from orlop.files.atomic import lack_of_room
from orlop.files.importer.config import check_config
from orlop.files.importer.safetensors import ITEM_BYTES
from orlop.files.importer.tensors import Output, TensorMap
from orlop.files.importer.vocabulary import add_vocabulary
from orlop.progress import Progress

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}


class Import:
    """One import. Creating it checks everything but the weights, which only `write` needs."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._config = config = check_config(folder)
        self._writer = writer = gguf.GGUFWriter(None, config.architecture)
        writer.add_type("model")
        writer.add_name(name.encode(errors="replace").decode() or "model")
        for key, value in config.metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
            writer.add_key_value(f"{config.architecture}.{key}", value, unsigned)
        add_vocabulary(writer, folder, config.vocabulary)

    def check_weights(self) -> list[Output]:
        """Only their headers are read."""
        return list(TensorMap(self._folder, self._config).outputs())

    def write(self, target: Path, progress: Progress) -> None:
        writer, outputs = self._writer, self.check_weights()
        sizes = [math.prod(output.shape) * ITEM_BYTES[output.type] for output in outputs]
        total_bytes = sum(sizes)
        if lack := lack_of_room(target.parent, total_bytes):
            raise OSError(errno.ENOSPC, f"it needs {lack}")

        writer.add_file_type(_FILE_TYPES[outputs[sizes.index(max(sizes))].type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for output, nbytes in zip(outputs, sizes, strict=True):
            kind = gguf.GGMLQuantizationType[output.type]
            writer.add_tensor_info(output.name, output.shape, np.dtype(np.float32), nbytes, kind)
        try:
            writer.write_header_to_file(target)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

        done_bytes = 0
        with target.open("ab") as file:
            writer.write_padding(file, file.tell())
            for output, nbytes in zip(outputs, sizes, strict=True):
                for chunk in output.chunks:
                    done_bytes += file.write(chunk)
                    progress(f"Importing {self._name}", done_bytes, total_bytes)
                writer.write_padding(file, nbytes)
