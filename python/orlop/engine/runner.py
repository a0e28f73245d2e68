"""Takes one batch from the scheduler through the runtime, and back."""

import time
from collections.abc import Callable, Sequence

from .. import _core
from ..errors import Error
from ..scheduler import Batch, Output, Result, Scheduler
from .generation import Generation
from .masks import Masks
from .speculation import Speculator


class Runner:
    def __init__(
        self,
        runtime: _core.Runtime,
        scheduler: Scheduler[Generation],
        speculator: Speculator | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.step_began: tuple[int, int] | None = None
        """The value of `awake_s` and the rows of the step in progress."""
        self.awake_s = 0
        """A count of seconds that stands still while the process is stopped or the PC sleeps."""
        self._runtime = runtime
        self._scheduler = scheduler
        self._speculator = speculator
        self._clock = clock
        self.masks = Masks()

    def add(self, task: Generation) -> None:
        self._scheduler.add(task)
        self.masks.follow(task, None)

    def step(self) -> bool:
        """False if there was nothing to compute."""
        if (batch := self._scheduler.schedule()) is None:
            return False
        self.step_began = (self.awake_s, batch.rows)
        for task in self._scheduler.running:
            if task.first_token_at is None:
                task.report_progress(task.computed, self._clock())
        speculator, tasks = self._speculator, [entry.task for entry in batch.entries]
        replying = all(task.replying for task in tasks)
        if speculator is not None and replying:
            room = self._scheduler.slots.free_tokens
            batch = batch.with_drafts(speculator.propose(tasks, room, self._clock))
        output = self._run(batch)
        if speculator is not None and replying and output.error is None:
            sampled = {task: r.tokens for task, r in zip(tasks, output.results, strict=True)}
            speculator.learn(sampled, batch.rows - len(tasks), output.seconds)
        elif speculator is not None:
            speculator.interrupt()
        self.step_began = None
        self._scheduler.update(batch, output)
        for task in tasks:
            self.masks.wait_for(task)
        return True

    def _run(self, batch: Batch[Generation]) -> Output:
        began, results, output = self._clock(), [Result() for _ in batch.entries], 0
        try:
            sampled = self._submit(batch)
            alone = len(self._scheduler.running) + len(self._scheduler.waiting) == 1
            self.masks.after_step(self._clock() - began, alone)
            for entry, result in zip(batch.entries, results, strict=True):
                task, result.kept = entry.task, len(entry.tokens)
                if task.first_token_at is None:
                    task.report_progress(task.computed + result.kept, self._clock())
                # The row that predicts the next token is the last, or the one before a draft.
                draft = entry.tokens[1:] if batch.kind == "verify" else ()
                row = output + entry.outputs - 1 - len(draft)
                if task.all_logits:
                    task.read_logits(self._runtime, range(output, row + 1))
                if task.limit and task.computed + result.kept >= len(task.tokens):
                    self._sample(task, draft, row, sampled[row], result)
                output += entry.outputs
            kept = [result.kept for result in results]
            if self._speculator is not None:
                self._speculator.observe({e.task: len(e.tokens) for e in batch.entries}, kept)
            if batch.kind == "verify":
                self._runtime.commit(kept)
        except Error as error:
            return Output(results, self._clock() - began, error)
        return Output(results, self._clock() - began)

    def _submit(self, batch: Batch[Generation]) -> list[int | None]:
        """A token for each output that can be sampled at once, which a draft's cannot."""
        entries = [entry[1:] for entry in batch.entries]
        if batch.kind == "verify":
            self._runtime.submit(entries, verify=True)
            return [None] * batch.rows
        samplers: list[_core.Sampler | None] = []
        for entry in batch.entries:
            samplers += [None if entry.task.all_logits else entry.task.sampler] * entry.outputs
        return self._runtime.submit(entries, samplers)

    def _sample(
        self, task: Generation, draft: Sequence[int], output: int, token: int | None, result: Result
    ) -> None:
        """Sample row after row while the draft agrees, so that a draft never changes a reply."""
        metrics, right = self._scheduler.metrics, 0
        try:
            while True:
                if token is None:
                    # If the step could not sample it, this raises an error that says why.
                    token = self._runtime.sample(output + right, task.sampler)
                task.accept(token, result)
                if result.end is not None or task.generated + len(result.tokens) == task.limit:
                    break
                self.masks.follow(task, token)
                if right == len(draft) or token != draft[right] or not self.masks.wait_for(task):
                    break
                token, right = None, right + 1
        except Error as error:
            result.end = error
        result.kept -= len(draft) - right
        task.drafted += len(draft)
        task.accepted += right
        metrics.drafts += bool(draft)
        metrics.drafted_tokens += len(draft)
        metrics.accepted_tokens += right
