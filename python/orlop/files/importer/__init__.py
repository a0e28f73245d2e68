"""Imports a folder of safetensors to GGUF, in the layout of llama.cpp's converter."""

from pathlib import Path

from orlop.files.importer.config import check_config
from orlop.files.importer.safetensors import INDEX_FILE, weight_files
from orlop.files.importer.write import Import

SMALL_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    INDEX_FILE,
)
"""What an import reads, if it is there, besides config.json and the weights."""

__all__ = ["SMALL_FILES", "Import", "check_config", "source_files", "weight_files"]


def source_files(folder: Path) -> list[Path]:
    """Everything in a folder that its import depends on."""
    paths = (folder / name for name in ("config.json", *SMALL_FILES, *weight_files(folder)))
    return [path for path in paths if path.exists()]
