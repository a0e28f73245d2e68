"""Options that several commands share, declared once, with llama.cpp's spellings."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..errors import UsageError
from ..progress import Progress
from .terminal import notice

if TYPE_CHECKING:
    from ..loading import Drafting, Job, Model


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass among a command's parameters into its fields, as typer needs.

    Fields of the same name in several groups are one option.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)
    }
    own = {name: parameter for name, parameter in parameters.items() if name not in groups}
    flat = dict(own)
    for group in groups.values():
        flat |= inspect.signature(group).parameters

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        built = {
            name: group(**{field: values[field] for field in group.__dataclass_fields__})
            for name, group in groups.items()
        }
        command(**built, **{name: values[name] for name in own})

    gathered.__signature__ = inspect.Signature([*flat.values()])  # type: ignore[attr-defined]
    gathered.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    return gathered


def option(*names: str, help: str, metavar: str = "N", **limits: Any) -> Any:
    return Option(*names, help=help, metavar=metavar, **limits)


Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Source:
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A GGUF file, user/repo[:quant], or a safetensors folder."),
    ] = None
    model_option: Annotated[
        str | None, option("-m", "--model", metavar="MODEL", help="Another way to name the model.")
    ] = None
    hf_repo: Annotated[
        str | None,
        option(
            "-hf", "-hfr", "--hf-repo", metavar="REPO", help="user/repo[:quant] on Hugging Face."
        ),
    ] = None
    hf_file: Annotated[
        str | None, option("-hff", "--hf-file", metavar="FILE", help="A file of that repository.")
    ] = None
    hf_token: Annotated[
        str | None, option("-hft", "--hf-token", metavar="TOKEN", help="For a gated repository.")
    ] = None
    offline: Annotated[bool, Option("--offline", help="Use only cached downloads.")] = False

    def name(self, default: str | None = None) -> str:
        repo = None if self.hf_repo is None else hub_name(self.hf_repo)
        names = [name for name in (self.model, self.model_option, repo) if name is not None]
        if len(names) > 1:
            raise UsageError("the model is named twice; give one of MODEL, -m and -hf")
        if (name := names[0] if names else default) is None:
            raise UsageError("no model is named; give a GGUF file or user/repo[:quant]")
        return name

    def open(self, progress: Progress, default: str | None = None, **how: Any) -> "Model":
        """`how` is for `Model.open`."""
        from ..loading import Model

        how |= {"offline": self.offline, "hf_file": self.hf_file, "hf_token": self.hf_token}
        return Model.open(self.name(default), progress, **how)

    def add_drafter(
        self, model: "Model", job: "Job", progress: Progress, header_only: bool = False
    ) -> "Model":
        how = {"offline": self.offline, "hf_token": self.hf_token, "header_only": header_only}
        return model.with_drafter(job.drafting, progress, **how)


@dataclass(frozen=True)
class Planning:
    context: Annotated[
        int | None, option("-c", "--ctx-size", help="Tokens of context, for all sequences.")
    ] = None
    sequences: Annotated[
        int,
        option(
            "-np", "--parallel", help="Sequences at once: 1, or 4 to serve.", show_default=False
        ),
    ] = 1
    threads: Annotated[int | None, option("-t", "--threads", help="CPU threads.")] = None
    k_type: Annotated[
        str, option("-ctk", "--cache-type-k", metavar="TYPE", help="Keys: f16, q8_0 or q4_0.")
    ] = "f16"
    v_type: Annotated[
        str, option("-ctv", "--cache-type-v", metavar="TYPE", help="Values: f16, q8_0 or q4_0.")
    ] = "f16"
    chunk: Annotated[
        int | None, option("-ub", "--ubatch-size", help="The most prompt tokens in one step.")
    ] = None
    batch: Annotated[
        int | None, option("-b", "--batch-size", help="Another ceiling on the tokens in one step.")
    ] = None
    batch_threads: Annotated[
        int | None, option("-tb", "--threads-batch", help="Another ceiling on CPU threads.")
    ] = None
    gpu_layers: Annotated[
        str | None,
        option("-ngl", "--gpu-layers", "--n-gpu-layers", help="The most layers on GPUs."),
    ] = None
    devices: Annotated[
        str | None,
        option(
            "-dev", "--device", metavar="LIST", help="GPUs to choose from: CUDA0,CUDA1 or none."
        ),
    ] = None
    main_gpu: Annotated[
        int | None, option("-mg", "--main-gpu", help="The GPU that runs the output layer.")
    ] = None
    split_mode: Annotated[
        str, option("-sm", "--split-mode", metavar="MODE", help="layer, or none for one GPU.")
    ] = "layer"
    shares: Annotated[
        str | None,
        option("-ts", "--tensor-split", metavar="LIST", help="Each GPU's share of layers: 3,1."),
    ] = None
    overrides: Annotated[
        list[str] | None,
        option(
            "-ot",
            "--override-tensor",
            metavar="PATTERN=HOME",
            help="Keep matching tensors on CPU or CUDA0. Repeatable.",
        ),
    ] = None
    host_experts: Annotated[
        bool, Option("-cmoe", "--cpu-moe", help="Keep all experts in host memory.")
    ] = False
    host_expert_layers: Annotated[
        int | None, option("-ncmoe", "--n-cpu-moe", help="The same for the first N layers.")
    ] = None
    host_dense_layers: Annotated[
        int | None,
        option("-ncffn", "--n-cpu-ffn", help="Keep the first N layers' dense weights on the host."),
    ] = None
    expert_cache_mib: Annotated[
        int | None, option("--moe-cache-mib", help="The most VRAM that caches experts.")
    ] = None
    spare_vram_mib: Annotated[
        int | None, option("-fitt", "--fit-target", metavar="MIB", help="VRAM to leave free.")
    ] = None
    min_context: Annotated[
        int | None,
        option("-fitc", "--fit-ctx", help="The least context that the planner may pick."),
    ] = None
    kv_gpu_layers: Annotated[
        int | None, option("--kv-gpu-layers", help="The most attention layers with KV in VRAM.")
    ] = None
    host_kv: Annotated[
        bool, Option("-nkvo", "--no-kv-offload", help="The same as --kv-gpu-layers 0.")
    ] = False
    emulate: Annotated[
        str | None,
        option("--emulate", metavar="RIG", help="Imitate a rig's capacities and link speeds."),
    ] = None
    exact: Annotated[
        bool, Option("--exact", help="Make logits independent of placement, batch and caches.")
    ] = False
    saved_plan: Annotated[
        str | None, option("--plan", metavar="FILE", help="Use the output of `orlop plan --json`.")
    ] = None

    def job(self, machine: str | None = None, drafting: "Drafting | None" = None) -> "Job":
        from ..loading import Job
        from ..planner import Constraints, Workload
        from ..planner.options import MAX_COUNT

        # llama.cpp's users write -c 0 and -t -1 to leave the choice to the program.
        workload = Workload(
            self.context or None, self.sequences, self.k_type, self.v_type, self.exact
        )
        threads = [n for n in (self.threads, self.batch_threads) if n not in (None, 0, -1)]
        constraints = Constraints(
            threads=min(filter(None, threads), default=None),
            chunk=min((n for n in (self.chunk, self.batch) if n is not None), default=None),
            gpus=None if self.devices is None else _gpus(self.devices),
            gpu_layers=None if self.gpu_layers is None else layer_ceiling(self.gpu_layers),
            kv_gpu_layers=0 if self.host_kv else self.kv_gpu_layers,
            expert_cache_mib=self.expert_cache_mib,
            spare_vram_mib=self.spare_vram_mib,
            main_gpu=self.main_gpu,
            one_gpu=_one_gpu(self.split_mode),
            shares=None if self.shares is None else _shares(self.shares),
            overrides=tuple(map(_override, ",".join(self.overrides).split(",")))
            if self.overrides
            else None,
            host_expert_layers=MAX_COUNT if self.host_experts else self.host_expert_layers,
            host_dense_layers=self.host_dense_layers,
            min_context=self.min_context,
        )
        return Job.from_files(
            workload,
            constraints,
            machine=machine,
            emulate=self.emulate,
            plan=self.saved_plan,
            drafting=drafting,
        )


def hub_name(repo: str) -> str:
    return repo if re.match(r"(https://)?(hf|huggingface)\.co/", repo) else f"hf.co/{repo}"


def _gpus(text: str) -> tuple[int, ...]:
    if text.lower() == "none":
        return ()
    if not re.fullmatch(r"((cuda)?[0-9]{1,3}(, ?|$))+", text, re.IGNORECASE):
        raise UsageError(f"-dev {text} names no GPU; write CUDA0, CUDA0,CUDA1 or none")
    return tuple(dict.fromkeys(int(number) for number in re.findall("[0-9]+", text)))


def _one_gpu(mode: str) -> bool | None:
    if mode in ("row", "tensor"):
        notice(f"-sm {mode} has no effect: orlop splits a model by layers")
    elif mode not in ("none", "layer"):
        raise UsageError(f"-sm is {mode!r}; give layer or none")
    return mode == "none" or None


def _shares(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split("[,/]", text)))
    except ValueError:
        raise UsageError(f"-ts is {text!r}; give proportions such as 3,1") from None


def _override(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.+)=(?:cpu|cuda_host|cuda([0-9]{1,3}))", text, re.IGNORECASE)
    if not found:
        raise UsageError(f"-ot {text} names no home; write PATTERN=CPU or PATTERN=CUDA0")
    return found[1], None if found[2] is None else int(found[2])


def layer_ceiling(text: str, flag: str = "-ngl") -> int | None:
    if text in ("all", "auto", "-1"):
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise UsageError(f"{flag} is {text!r}; give a number of layers, all or auto")
    return int(text)
