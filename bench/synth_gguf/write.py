"""Write a GGUF file with the shapes of a published model and synthetic weights.

The file has the tensors, metadata and Q4_K_M type mix that llama.cpp expects, so it costs the
same memory and arithmetic as the real model. The text it generates is meaningless.

Matrices are assembled from small pools of random quantised blocks and preserve the variance of
their input. The token embedding outweighs what the layers add before any router, so the choice
of experts follows the current token at every depth. For random token ids, `uniform` routing
picks all experts about equally often, and `skewed` routing gives the most popular quarter of
each layer's experts about 65% of the picks.

`--tiny` gives a file of a few MB for tests. It keeps the layer types and head sizes, and makes
norm weights and scales uneven, so that a mistake in a layer moves the logits. Its windowed and
sparse attention see about 32 tokens, so only longer prompts exercise them. The presets
that are named after an architecture alone exist only at that size.

`--nextn` adds a draft (multi-token prediction) block, and leaves the other weights as they are.
Being random, it guesses the model's tokens no better than chance.

The tokenizer is a byte-level BPE whose filler tokens are a space and one to four letters.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from .blocks import Tensor
from .families import tables
from .metadata import add_hyperparameters, add_qwen4_hyperparameters, add_tokenizer
from .models import PRESETS, DeltaNet, Model, shrink
from .tables import VOCABULARY, Table
from .weights import Weights


def write_model(path: Path, name: str, model: Model, skewed: bool, seed: int, hollow: bool) -> None:
    tensors = list(Weights(model, skewed, seed).tensors())
    if model.nextn:
        if not model.may_have_nextn:
            raise ValueError(f"a {model.arch} model has no nextn block")
        tensors += Weights(model, False, seed + 1).draft_block()
    writer = gguf.GGUFWriter(path, model.arch)
    writer.add_name(name)
    add_hyperparameters(writer, model)
    add_qwen4_hyperparameters(writer, model)
    add_tokenizer(writer, model.vocab, "qwen35" if isinstance(model.local, DeltaNet) else "qwen2")
    finish(writer, path, tensors, hollow)


def write_table(path: Path, name: str, table: Table, seed: int, hollow: bool) -> None:
    writer = gguf.GGUFWriter(path, table.arch)
    writer.add_name(name)
    table.add_hyperparameters(writer)
    add_tokenizer(writer, VOCABULARY)
    finish(writer, path, list(table.all_tensors(seed)), hollow)


def write_tiny(path: Path, preset: str, nextn: bool = False) -> None:
    """Write the tiny version of a preset, or a family's table."""
    if preset in PRESETS:
        model = replace(shrink(PRESETS[preset]), nextn=nextn)
        write_model(path, preset, model, skewed=False, seed=0, hollow=False)
    else:
        table = tables()[preset]
        write_table(path, preset, table.with_nextn() if nextn else table, seed=0, hollow=False)


def finish(writer: gguf.GGUFWriter, path: Path, tensors: list[Tensor], hollow: bool) -> None:
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.quant
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for tensor in tensors:
            if hollow:
                file.seek(file.truncate(file.tell() + tensor.nbytes))
            else:
                file.writelines(chunk.data for chunk in tensor.chunks)
            writer.write_padding(file, tensor.nbytes)


def chosen_model(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Model:
    model = shrink(PRESETS[args.preset]) if args.tiny else PRESETS[args.preset]
    if args.layers is not None:
        model = replace(model, layers=args.layers)
    if model.layers < model.period:
        parser.error(f"{args.preset} needs --layers of at least {model.period}")
    if args.ngram_rows is not None:
        if not model.ngrams:
            parser.error(f"{args.preset} has no n-gram tables")
        if not 2 <= args.ngram_rows <= 100_000_000:
            parser.error("--ngram-rows must be from 2 to 100000000")
        model = replace(model, ngrams=replace(model.ngrams, rows=args.ngram_rows))
    return replace(model, nextn=args.nextn)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="synth_gguf", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("preset", choices=[*PRESETS, *tables()])
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    parser.add_argument("--layers", type=int, help="layer count (default: the published one)")
    parser.add_argument("--tiny", action="store_true", help="shrink the model to a few MB")
    parser.add_argument(
        "--hollow", action="store_true", help="leave the weights as holes: for planning only"
    )
    parser.add_argument(
        "--ngram-rows", type=int, help="rows per n-gram table (the published 20000000 take 35 GB)"
    )
    parser.add_argument("--nextn", action="store_true", help="add a draft block")
    parser.add_argument("--routing", choices=("uniform", "skewed"), default="uniform")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    if args.seed < 0:
        parser.error("--seed must not be negative")
    label = f"tiny {args.preset}" if args.tiny else args.preset
    name = f"synthetic {label} ({args.routing} routing, seed {args.seed})"
    try:
        if args.preset in PRESETS:
            model = chosen_model(parser, args)
            layers = model.layers
            write_model(args.out, name, model, args.routing == "skewed", args.seed, args.hollow)
        else:
            resized = args.layers is not None or args.ngram_rows is not None
            if not args.tiny or resized or args.routing != "uniform":
                parser.error(
                    f"{args.preset} needs --tiny, and takes only --seed, --hollow and --nextn"
                )
            table = tables()[args.preset]
            layers = len(table.layers)
            table = table.with_nextn() if args.nextn else table
            write_table(args.out, name, table, args.seed, args.hollow)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.exit(1, f"cannot write {args.out}: {error.strerror}\n")
    unit, scale = ("MB", 1e6) if args.tiny else ("GB", 1e9)
    print(f"{args.out}: {layers} layers, {args.out.stat().st_size / scale:.2f} {unit}")
