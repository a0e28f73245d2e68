"""A loaded model."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import ContextError, UsageError
from ..files import ModelFile
from ..planner import Plan
from ..progress import Progress, silent
from ..text import ChatTemplate, ReplyDecoder, Tokenizer
from .job import Job, Model, make_job_plan
from .reply import Completion, Reply
from .request import Listener, Request, Ticket
from .sampling import Sampling, make_sampler
from .sequence import SharedSequence
from .start import start
from .status import Metrics, Serving, SlotFile, SlotView

if TYPE_CHECKING:
    from .._core import Stats

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Iterable[int] | Messages
Stop = str | Sequence[str] | None


class Engine:
    """What `orlop.load` returns. Calls from several threads take turns."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        runtime: _core.Runtime,
        tokenizer: Tokenizer,
        progress: Progress = silent,
    ) -> None:
        program, settings = model.dry_run.program, plan.layout.settings
        self.plan = plan
        self.file = model.file
        self.tokenizer = tokenizer
        self._progress = progress
        self._vocabulary = program.vocabulary
        self._trained_context = program.trained_context
        self.context = min(settings.context, program.trained_context)
        """The most tokens that one request may use."""
        self._sequence = SharedSequence(runtime, settings.chunk, program.vocabulary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free all memory. A call running in another thread ends with an error."""
        self._sequence.close()

    def tokenize(self, text: str) -> list[int]:
        """Adds no start or end token."""
        return self.tokenizer.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self._ids(ids))

    def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """An array of [len(ids), vocabulary], computed from an empty context."""
        tokens = self._ids(ids)
        self._check_length(tokens)
        return self._sequence.logits(tokens)

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int | None = None,
        stop: Stop = None,
        **sampling: Unpack[Sampling],
    ) -> Completion:
        """Continue text or token ids. Text gets the start token if the model wants one."""
        return self._reply(self._prompt(prompt), max_tokens, stop, sampling).complete()

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        stop: Stop = None,
        **sampling: Unpack[Sampling],
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        return self._reply(self.template.encode(messages), max_tokens, stop, sampling).complete()

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        stop: Stop = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[str]:
        """The text of `generate`, or of `chat` for a list of messages, piece by piece."""
        return begin_reply(self, prompt, max_tokens, stop, sampling).pieces

    def stats(self) -> dict[str, Any]:
        """Counts of all decode steps since loading, and the memory in use now."""
        with self._sequence.turn() as runtime:
            return with_ratios(runtime.stats())

    def submit(self, request: Request, listener: Listener) -> Ticket:
        """Queue a request without waiting. Events may arrive before this returns.

        Raises PromptTooLongError, QueueFullError, UsageError, or DeviceError when unhealthy.
        """
        raise NotImplementedError

    def health(self) -> str | None:
        """None, or why no request can be served: the engine is closed, broken or hung."""
        raise NotImplementedError

    def metrics(self) -> Metrics:
        """Like `slots`, `stats` and `health`, it never waits for a step."""
        raise NotImplementedError

    def slots(self) -> list[SlotView]:
        raise NotImplementedError

    def save_slot(self, slot: int, path: Path) -> Future[SlotFile]:
        """Write a slot's sequence atomically, once it is idle.

        A bad slot number raises UsageError at once. The future may fail with FileError.
        """
        raise NotImplementedError

    def restore_slot(self, slot: int, path: Path) -> Future[SlotFile]:
        """A link, or a missing, damaged or foreign file, gives FileError and changes nothing."""
        raise NotImplementedError

    def erase_slot(self, slot: int) -> Future[int]:
        """Forget a slot's sequence, and count its tokens."""
        raise NotImplementedError

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.from_file(self.file, self.tokenizer)

    def _prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            ids, first = self.tokenize(prompt), self.tokenizer.bos_id
            if self.tokenizer.add_bos and first is not None and ids[:1] != [first]:
                ids.insert(0, first)
            return ids
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self.template.encode(prompt)  # type: ignore[arg-type]
        return self._ids(prompt)

    def _ids(self, ids: Iterable[Any]) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError
            tokens = list(map(operator.index, ids))
        except TypeError:
            raise UsageError("token ids must be a list of whole numbers; see `tokenize`") from None
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise UsageError(
                    f"there is no token {token}; ids run from 0 to {self._vocabulary - 1}"
                )
        return tokens

    def _check_length(self, tokens: list[int]) -> None:
        if len(tokens) > self.context:
            advice = " or raise the context (-c)" if len(tokens) <= self._trained_context else ""
            raise ContextError(
                f"the prompt has {len(tokens)} tokens and the context holds {self.context}; "
                f"shorten it{advice}"
            )

    def _reply(
        self, prompt: list[int], max_tokens: int | None, stop: Stop, sampling: Mapping[str, object]
    ) -> Reply:
        self._sequence.check_open()
        if not prompt:
            raise UsageError("the prompt is empty; give at least one token")
        self._check_length(prompt)
        # The last token is sampled and never fed back, so it needs no room.
        limit = self.context - len(prompt) + 1
        if max_tokens is not None:
            if not hasattr(max_tokens, "__index__") or max_tokens < 0:
                raise UsageError(
                    f"max_tokens is {max_tokens!r}; give a whole number from 0, or None"
                )
            limit = min(limit, max_tokens)
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise UsageError(f"stop is {stop!r}; give a string or a list of strings")
        sampler = make_sampler(sampling, self.file.metadata, self.context)
        decoder, end_ids = ReplyDecoder(self.tokenizer, stops), self.tokenizer.end_ids
        return Reply(self._sequence, prompt, limit, sampler, decoder, end_ids, self._progress)


def begin_reply(
    engine: Engine,
    prompt: Prompt,
    max_tokens: int | None,
    stop: Stop,
    sampling: Mapping[str, object],
) -> Reply:
    """For callers inside orlop that want both the pieces and the completion."""
    return engine._reply(engine._prompt(prompt), max_tokens, stop, sampling)


def with_ratios(counts: "Stats") -> dict[str, Any]:
    """With no expert behind the cache nothing misses, so the hit rate is 1."""
    uses, tokens = counts["expert_uses"], counts["decode_tokens"]
    host_bytes = counts["link_bytes"] + counts["cpu_bytes"]
    return {
        "expert_hit_rate": counts["expert_hits"] / uses if uses else 1.0,
        "host_bytes_per_token": host_bytes / tokens if tokens else 0.0,
        **counts,
    }


def load_engine(
    model: Model,
    job: Job,
    progress: Progress = silent,
    chat: bool = False,
    serving: Serving | None = None,
) -> Engine:
    """Plan and load. With `chat`, a missing or broken template fails before the weights load.

    The number of slots is the workload's `sequences`.
    """
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(_tokenizer, model.file, chat)
        plan = make_job_plan(model, job)

        def report(activity: str, done: int, total: int) -> None:
            if tokenizer.done():
                tokenizer.result()
            progress(activity, done, total)

        if tokenizer.done():
            tokenizer.result()
        runtime, plan = start(model, job, plan, report)
        try:
            return Engine(model, plan, runtime, tokenizer.result(), progress)
        except BaseException:
            runtime.close()
            raise


def _tokenizer(file: ModelFile, chat: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_file(file)
    if chat:
        ChatTemplate.from_file(file, tokenizer)
    return tokenizer
