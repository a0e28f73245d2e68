"""Loads an engine, while another thread builds its tokenizer."""

from concurrent.futures import ThreadPoolExecutor

from ..files import ModelFile
from ..loading import Job, Model
from ..options import Serving
from ..progress import Progress, silent
from ..runtime import Settings
from ..text import ChatTemplate, Tokenizer
from .engine import Engine
from .startup import start_loop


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
    serving = serving or Serving()
    # This finds shapes that disagree, before any time or memory goes into the vocabulary.
    model.dry_run.layer_costs(Settings(context=1, chunk=1))
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(_tokenizer, model.file, chat)

        def report(activity: str, done: int, total: int) -> None:
            if tokenizer.done():
                tokenizer.result()
            progress(activity, done, total)

        loop, plan = start_loop(model, job, serving, report)
        try:
            return Engine(model, job, serving, tokenizer.result(), progress, loop, plan)
        except BaseException:
            loop.close()
            raise


def _tokenizer(file: ModelFile, chat: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_file(file)
    if chat:
        ChatTemplate.from_file(file, tokenizer)
    return tokenizer
