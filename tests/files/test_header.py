import os
import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

from files.builders import TENSORS, write_gguf
from orlop.errors import Error, FileError, UnsupportedError
from orlop.files import open_model
from orlop.files.tensor_types import TENSOR_TYPES


def assert_holds_the_tensors(model):
    assert list(model.tensors) == list(TENSORS)
    for name, values in TENSORS.items():
        np.testing.assert_array_equal(model.read(name), values)


def raw_header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def raw_tensor(name, row=32, type_id=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, row, type_id, offset)


def test_block_sizes_are_those_of_the_gguf_package():
    for kind in set(gguf.GGMLQuantizationType) - {gguf.GGMLQuantizationType.Q8_1}:
        name, *sizes = TENSOR_TYPES[kind]
        assert (name, *sizes) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


def test_importing_loads_no_slow_package():
    code = "import sys, orlop.files; print({'gguf', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_quantised_model_reads_as_the_gguf_package_reads_it(tmp_path):
    from synth_gguf.models import PRESETS, shrink
    from synth_gguf.write import write_model

    path = tmp_path / "m.gguf"
    write_model(path, "tiny", shrink(PRESETS["gemma4-26b-a4b"]), False, 0, False)
    model, oracle = open_model(path), gguf.GGUFReader(path)
    assert model.metadata == {
        key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")
    }
    for theirs in oracle.tensors:
        ours = model.tensors[theirs.name]
        assert (ours.type, ours.shape) == (theirs.tensor_type.name, tuple(theirs.shape[::-1]))
        assert (ours.offset, ours.nbytes) == (theirs.data_offset, theirs.n_bytes)
        values = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(model.read(ours.name), values)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("name", ["mon modèle.gguf", "sha256-0123abcd"])
def test_versions_alignments_and_names(tmp_path, version, alignment, name):
    path = write_gguf(tmp_path / name, alignment=alignment)
    path.write_bytes(b"GGUF" + bytes([version]) + path.read_bytes()[5:])
    model = open_model(path)
    assert (model.architecture, model.size_bytes) == ("llama", path.stat().st_size)
    assert_holds_the_tensors(model)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    return [tmp_path / f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3)]


def test_a_split_model_is_named_by_any_part(parts):
    for part in parts:
        model = open_model(part)
        assert model.paths == parts
        assert [tensor.file for tensor in model.tensors.values()] == [1, 1, 2]
        assert_holds_the_tensors(model)


def test_parts_may_be_links_to_blobs_or_be_reached_through_a_link(parts, tmp_path):
    (tmp_path / "latest.gguf").symlink_to(parts[1])
    assert_holds_the_tensors(open_model(tmp_path / "latest.gguf"))
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{index}"))
    assert_holds_the_tensors(open_model(parts[2]))
    with pytest.raises(FileError, match="one of 3 parts"):
        open_model(tmp_path / "blob0")


def test_a_wrong_or_missing_part_is_named(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(FileError, match="is not part 3 of 3"):
        open_model(parts[0])
    parts[1].unlink()
    with pytest.raises(FileError, match=f"{parts[1].name} is missing"):
        open_model(parts[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b'\x10\0\0\0\0\0\0\0{"a"', "safetensors file"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (b"\x7fELF", "not a GGUF file"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (raw_header(0, 0), "no architecture"),
        (raw_header(1, 0) + raw_tensor(b"a", row=33, type_id=8), "cannot be Q8_0"),
        (raw_header(1, 0) + raw_tensor(b"a", offset=4), "not aligned"),
        (raw_header(2, 0) + raw_tensor(b"a") + raw_tensor(b"b", offset=32), "overlap"),
    ],
)
def test_foreign_files_are_named_in_one_line(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(Error, match=f"^[^\n]*{message}[^\n]*; [^\n]+$"):
        open_model(tmp_path / "m.gguf")


def test_an_unknown_type_names_the_tensor_and_the_id(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_header(1, 0) + raw_tensor(b"blk.0.x", type_id=137))
    with pytest.raises(UnsupportedError, match=r"blk\.0\.x.* 137"):
        open_model(tmp_path / "m.gguf")


def test_companions_of_a_model_are_named(tmp_path):
    with pytest.raises(FileError, match="projector"):
        open_model(write_gguf(tmp_path / "a.gguf", "clip"))
    with pytest.raises(FileError, match="LoRA"):
        open_model(write_gguf(tmp_path / "b.gguf", keys={"general.type": "adapter"}))


def test_a_pipe_and_a_dead_link_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    with pytest.raises(FileError, match="not a regular file"):
        open_model(tmp_path / "pipe")
    with pytest.raises(FileError, match="links to a file that does not exist"):
        open_model(tmp_path / "link")


def test_every_cut_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={"words": ["a", "bc"], "numbers": [1, 2]})
    for size in range(path.stat().st_size - 1, 3, -1):
        os.truncate(path, size)
        with pytest.raises(FileError, match="cut short"):
            open_model(path)


def test_a_changed_byte_gives_a_model_inside_the_file_or_our_error(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={"words": ["a", "bc"]}, alignment=64)
    sound = path.read_bytes()
    for at in range(open_model(path).tensors["t0"].offset):
        for byte in (0, 9, 0xFF):
            path.write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
            try:
                tensors = open_model(path).tensors.values()
            except Error:
                continue
            assert all(tensor.offset + tensor.nbytes <= len(sound) for tensor in tensors)


@pytest.mark.parametrize(
    "header",
    [
        raw_header(1 << 60, 0),
        raw_header(0, 1 << 30),
        raw_header(0, 1) + struct.pack("<Q", 1 << 29),
        raw_header(0, 1) + text(b"k") + struct.pack("<IQ", 8, 1 << 29),
        raw_header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 26),
        raw_header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 29),
        raw_header(1 << 14, 1) + text(b"k") + struct.pack("<IIQ", 9, 6, 1 << 22),
    ],
)
def test_false_counts_in_a_large_file_cost_little_memory(tmp_path, header):
    path = tmp_path / "m.gguf"
    path.write_bytes(header)
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="damaged"):
            open_model(path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
