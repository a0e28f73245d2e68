"""Record llama.cpp's logits for tiny synthetic models, as the cases of test_reference.py.

    python tests/models/record.py --llama /path/to/llama.cpp qwen3-8b granite

llama.cpp is given a copy of the model with every weight expanded to a float, so that the
reference has none of the rounding of activations that quantised products bring.
"""

import argparse
import ctypes
import hashlib
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

RECORDED = Path(__file__).parent / "recorded"
PROMPT_TOKENS = 80
KEPT_LOGITS = 96


class Params(ctypes.Structure):
    """Room for either kind of llama.cpp's parameters, whose layouts change between versions."""

    _fields_ = (("words", ctypes.c_int32 * 128),)


class Batch(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_int32),
        *((name, ctypes.c_void_p) for name in ("tokens", "embd", "pos", "n_seq", "seq", "logits")),
    )


class LlamaCpp:
    def __init__(self, folder):
        found = [path for sub in (".", "lib", "bin") for path in (folder / sub).glob("libllama.so")]
        if not found:
            sys.exit(f"{folder} has no libllama.so, in itself, lib/ or bin/")
        self.library = ctypes.CDLL(str(found[0]))
        self.call("backend_init", None)

    def call(self, name, result, *arguments):
        function = getattr(self.library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        if result is ctypes.c_void_p:
            return ctypes.c_void_p(value or sys.exit(f"llama_{name} failed"))
        return value

    def logits(self, path, tokens, vocabulary):
        pointer = ctypes.c_void_p
        params = self.call("model_default_params", Params)
        model = self.call("model_load_from_file", pointer, bytes(path), params)
        params = self.call("context_default_params", Params)
        # Flash attention sums in half precision. Its switch ends the first run of four defaults.
        params.words[bytes(params).index(b"\xff" * 16) // 4 + 3] = 0
        context = self.call("init_from_model", pointer, model, params)
        self.call("set_n_threads", None, context, 1, 1)
        wanted = np.ones(len(tokens), np.int8)
        batch = Batch(len(tokens), tokens=tokens.ctypes.data, logits=wanted.ctypes.data)
        if self.call("decode", ctypes.c_int32, context, batch):
            sys.exit("llama_decode failed")
        rows = self.call("get_logits", ctypes.POINTER(ctypes.c_float), context)
        logits = np.ctypeslib.as_array(rows, (len(tokens), vocabulary)).copy()
        self.call("free", None, context)
        self.call("model_free", None, model)
        return logits


def expand(source, target):
    """Copy a model with F32 weights, and return the size of its vocabulary."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return len(reader.fields["tokenizer.ggml.tokens"].data)


def main():
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))
    from synth_gguf.write import write_tiny

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="+", help="presets or tables of bench/synth_gguf")
    parser.add_argument(
        "--llama", type=Path, required=True, help="llama.cpp's installation or build folder"
    )
    args = parser.parse_args()
    llama = LlamaCpp(args.llama)
    for preset in args.presets:
        with tempfile.TemporaryDirectory() as folder:
            model, expanded = Path(folder, "model.gguf"), Path(folder, "expanded.gguf")
            write_tiny(model, preset)
            vocabulary = expand(model, expanded)
            rng = np.random.default_rng(0)
            tokens = rng.integers(vocabulary, size=PROMPT_TOKENS, dtype=np.int32)
            columns = np.sort(rng.choice(vocabulary, KEPT_LOGITS, replace=False))
            np.savez_compressed(
                RECORDED / f"{preset}.npz",
                tokens=tokens,
                columns=columns,
                logits=llama.logits(expanded, tokens, vocabulary)[:, columns].astype(np.float16),
                model_sha256=hashlib.sha256(model.read_bytes()).hexdigest(),
            )


if __name__ == "__main__":
    main()
