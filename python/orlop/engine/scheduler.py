"""Decides what each step computes. It is plain logic, run by one thread: see docs/scheduler.md."""

import bisect
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ..errors import Error, StalledError, UsageError
from .backend import PAGE_TOKENS, Backend, Span
from .history import TEMPLATE_TOKENS, common_length
from .host_cache import HostCache
from .request import Event, Failed, Finished, Logprobs, PromptProgress, Reason, Token
from .slots import Match, Slot, Slots
from .speculation import Speculator
from .status import Metrics
from .task import Task

log = logging.getLogger("orlop.scheduler")

REPLY_TOKENS = 256
"""The room to generate that admission leaves each request, in a large pool."""
TAIL_TOKENS = 8
"""A prompt's last checkpoint lies this far from its end, before the reply's opening."""
CHECKPOINT_SPACING = 4096
DECODE_SHARE = 0.25
"""Between two chunks of a prompt, replies run alone for this share of a chunk's time."""
MAX_FAILED_STEPS = 3
"""So many failures in a row mean that the device is lost."""
RATE_DECAY = 0.95

Mail = list[tuple[Task, Event]]


@dataclass(frozen=True)
class Limits:
    slots: int
    pool_tokens: int
    chunk: int
    cache_bytes: int
    checkpoints: int
    logit_rows: int
    """The most rows of logits that a step hands back for one task."""
    longest_span: int = 0
    """Several chunks, if a lone prompt can flow through several cards as a pipeline."""


@dataclass(frozen=True)
class Chore:
    """Work on one slot, which waits until that is idle and the pool can spare `tokens`."""

    slot: int
    work: Callable[[Slot], Any]
    result: Future[Any]
    tokens: int = 0


class Scheduler:
    def __init__(
        self,
        runtime: Backend,
        limits: Limits,
        deliver: Callable[[Mail], None],
        clock: Callable[[], float] = time.perf_counter,
        speculator: Speculator | None = None,
    ) -> None:
        self.metrics = Metrics(
            pool_tokens=limits.pool_tokens, cache_budget_bytes=limits.cache_bytes
        )
        self.cache = HostCache(runtime, limits.cache_bytes, limits.checkpoints)
        self.slots = Slots(runtime, limits.slots, limits.pool_tokens, self.cache, self.metrics)
        self.running: list[Task] = []
        self.waiting: list[Task] = []
        """Both are in the order of arrival, so a paused task is ahead of the queue."""
        self.chores: list[Chore] = []
        self.changed = False
        """Whether something has happened that may let a waiting task start, or cancel one."""
        self.step_began: tuple[float, int] | None = None
        """The time and the rows of the step in progress."""
        self._runtime = runtime
        self._limits = limits
        self._deliver = deliver
        self._clock = clock
        self._speculator = speculator
        self._reply_tokens = min(REPLY_TOKENS, limits.pool_tokens // 16)
        self._mail: Mail = []
        self._ended: list[Slot] = []
        self._replies_alone_until = 0.0
        self._failed_steps = 0
        self._recent_rows = self._recent_s = 0.0

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self.chores)

    def add(self, work: Task | Chore) -> None:
        if isinstance(work, Task):
            work.queued_at = self._clock()
            self.waiting.append(work)
            self.metrics.requests += 1
        else:
            self.chores.append(work)
        self.changed = True

    def tick(self) -> None:
        """Run one step. An exception means that the scheduler cannot go on: call `abandon`."""
        if self.changed:
            self.changed = False
            for task in [task for task in self.running + self.waiting if task.cancelled]:
                self._finish(task, "cancelled")
            self._settle()
            if self._do_chores():
                self._admit()
            self._settle()
        if self.running:
            rows = self._choose_rows()
            if drafts := self._drafts(rows):
                self._check(drafts)
            else:
                self._step(rows)
            self._settle()

    def abandon(self, error: Error) -> None:
        """Fail everything, without calling the runtime."""
        self._mail += [(task, Failed(error)) for task in self.running + self.waiting]
        for chore in self.chores:
            chore.result.set_exception(error)
        self.running, self.waiting, self.chores, self._ended = [], [], [], []
        self._settle()

    def _settle(self) -> None:
        """Events go out first, so that no reply waits for its own checkpoint."""
        if self._mail:
            mail, self._mail = self._mail, []
            self._deliver(mail)
        while self._ended:
            slot = self._ended.pop()
            self.cache.checkpoint(slot.id, slot.history)

    def _do_chores(self) -> bool:
        """False if one is waiting for room, which new tasks must then leave to it."""
        for chore in list(self.chores):
            slot = self.slots.all[chore.slot]
            if slot.busy:
                continue
            if chore.tokens and chore.tokens > self._uncommitted_tokens():
                return False
            try:
                chore.result.set_result(chore.work(slot))
            except Error as error:
                chore.result.set_exception(error)
            self.chores.remove(chore)
        return True

    def _uncommitted_tokens(self) -> int:
        promised = sum(task.demand(self._reply_tokens) - task.computed for task in self.running)
        return self._limits.pool_tokens - self.slots.busy_tokens() - promised

    def _admit(self) -> None:
        """Nothing overtakes a task that waits for room, so a long prompt cannot starve."""
        for task in list(self.waiting):
            if len(self.running) == self._limits.slots:
                return
            if task.request.slot is not None and self.slots.all[task.request.slot].busy:
                continue
            match = self.slots.match(task.tokens, task.reusable)
            if self._follows_another(task, match):
                continue
            demand = task.demand(self._reply_tokens)
            if isinstance(match.source, Slot) and match.source.busy:
                demand -= self._runtime.shareable_tokens(match.length)
            if self.running and demand > self._uncommitted_tokens():
                return
            try:
                self._start(task)
            except Error as error:
                self._fail(task, error)

    def _follows_another(self, task: Task, match: Match) -> bool:
        """Whether a running task is about to compute this one's prefix."""
        if self.cache.has_state and not self.cache.takes_checkpoints:
            return False
        for leader in self.running:
            if leader.computed < leader.prompt_length:
                common = min(common_length(leader.tokens, task.tokens), task.reusable)
                if common > max(leader.computed, match.length, PAGE_TOKENS):
                    self._stop_at(leader, common)
                    return True
        return False

    def _start(self, task: Task) -> None:
        slot, match = self.slots.take(task.tokens, task.reusable, task.request.slot)
        self._leave(task)
        bisect.insort(self.running, task, key=lambda task: task.id)
        task.slot, task.last_slot, task.computed = slot, slot.id, match.length
        slot.history.prompt_length = task.prompt_length
        self._choose_stops(task, match)
        if task.started_at is None:
            task.started_at, task.cached = self._clock(), match.length
            self.metrics.cached_tokens += match.length
            self._report_progress(task, task.started_at)
            log.debug(
                f"Request {task.id} reuses {match.length} of {task.prompt_length} tokens in slot "
                f"{slot.id}; it departs from what is cached at token {match.common}."
            )

    def _choose_stops(self, task: Task, match: Match) -> None:
        assert task.slot is not None
        hints, end = set(task.request.checkpoints), task.prompt_length
        self.cache.touch(*(c for c in task.slot.history.checkpoints if c.length in hints))
        if match.common >= match.length + PAGE_TOKENS:
            # Where two prompts have parted, a third is likely to.
            hints.add(match.common)
        if not any(end - TEMPLATE_TOKENS <= length < end for length in (*hints, match.length)):
            hints.add(end - TAIL_TOKENS)
        task.stops = []
        for length in hints:
            self._stop_at(task, length)

    def _stop_at(self, task: Task, length: int) -> None:
        wanted = self.cache.takes_checkpoints and task.logits is None
        if wanted and task.computed < length <= task.prompt_length and length not in task.stops:
            bisect.insort(task.stops, length)

    def _choose_rows(self) -> dict[Task, int]:
        """Each reply gets a row. Prompts share the rest, the oldest half and then the shortest."""
        slots, chunk = self.slots, self._limits.chunk
        while slots.free_tokens < len(self.running):
            if not slots.evict_idle():
                self._pause(self.running[-1])
        tasks = self.running[:chunk]
        rows = {task: 1 for task in tasks if task.computed + 1 == len(task.tokens)}
        if len(rows) == len(tasks) or (rows and self._clock() < self._replies_alone_until):
            return rows

        wanted = {task: self._wanted_rows(task) for task in tasks if task not in rows}
        if len(tasks) == 1 and not self.waiting and tasks[0].logits is None:
            chunk = max(chunk, self._limits.longest_span)
        total = min(len(rows) + sum(wanted.values()), chunk)
        while slots.free_tokens < total and slots.evict_idle():
            pass
        left = min(total, slots.free_tokens) - len(rows)
        oldest = next(iter(wanted))
        rows[oldest] = min(wanted[oldest], (left + 1) // 2)
        left -= rows[oldest]
        for task in sorted(wanted, key=wanted.__getitem__):
            if more := min(wanted[task] - rows.get(task, 0), left):
                rows[task] = rows.get(task, 0) + more
                left -= more
        return rows

    def _wanted_rows(self, task: Task) -> int:
        rows = (task.stops[0] if task.stops else len(task.tokens)) - task.computed
        return rows if task.logits is None else min(rows, self._limits.logit_rows)

    def _pause(self, task: Task) -> None:
        """Without room on the host, its tokens are computed again when it resumes."""
        slot = task.slot
        assert slot is not None
        task.parked = self.slots.evict(slot)
        if task.parked is not None:
            task.parked.held = True
        self._requeue(task, slot)
        self.metrics.pauses += 1

    def _requeue(self, task: Task, slot: Slot) -> None:
        self.slots.release(slot)
        self.running.remove(task)
        task.slot = None
        bisect.insort(self.waiting, task, key=lambda task: task.id)

    def _step(self, rows: dict[Task, int]) -> None:
        spans: list[Span] = []
        samplers: list[Any] = []
        tasks = []
        for task, count in rows.items():
            assert task.slot is not None
            end, outputs = task.computed + count, 0
            if task.logits is not None:
                outputs = count
            elif end == len(task.tokens) and task.limit:
                if task.request.grammar is not None and not self._constrain(task):
                    continue
                outputs = 1
            tasks.append((task, len(samplers)))
            spans.append((task.slot.id, task.tokens[task.computed : end], outputs))
            samplers += [task.sampler] * outputs
        if not spans:
            return

        began, total = self._clock(), sum(len(span[1]) for span in spans)
        self.step_began = (began, total)
        try:
            sampled = self._runtime.advance(spans, samplers)
        except Error as error:
            self._recover([task for task, _ in tasks], error)
            return
        finally:
            self.step_began = None
        now, self._failed_steps = self._clock(), 0
        self.slots.free_tokens -= total

        ran = {task: rows[task] for task, _ in tasks}
        replying, replies = all(task.replying for task in ran), 0
        if self._speculator is not None:
            self._speculator.observe(ran, list(ran.values()))
        for (task, output), (sequence, piece, outputs) in zip(tasks, spans, strict=True):
            self.slots.all[sequence].history.tokens.extend(piece)
            task.computed += len(piece)
            if task.computed > task.prompt_length and outputs:
                replies += 1
            else:
                self._after_chunk(task, len(piece), output, began, now)
            if outputs and task.logits is None:
                self._accept(task, sampled[output], output, now)
        self._count(replies, total - replies, now - began)
        if self._speculator is not None and replying:
            self._speculator.learn(ran, 0, self._clock() - began)
        elif self._speculator is not None:
            self._speculator.interrupt()

    def _drafts(self, rows: dict[Task, int]) -> dict[Task, list[int]]:
        if self._speculator is None or not all(task.replying for task in rows):
            return {}
        self.step_began = (self._clock(), self._limits.chunk)
        drafts = self._speculator.propose(list(rows), self.slots.free_tokens, self._clock)
        self.step_began = None
        return drafts

    def _check(self, drafts: dict[Task, list[int]]) -> None:
        """A step of replies with their drafts. Each keeps the tokens that it would have sampled."""
        assert self._speculator is not None
        slots = {task: task.slot for task in drafts if task.slot is not None}
        pieces = {task: [task.tokens[-1], *draft] for task, draft in drafts.items()}
        rows = {task: len(piece) for task, piece in pieces.items()}
        began, kept, output = self._clock(), {}, 0
        self.step_began = (began, sum(rows.values()))
        try:
            self._runtime.attempt([(slots[task].id, pieces[task], rows[task]) for task in drafts])
            now = self._clock()
            for task, draft in drafts.items():
                kept[task] = 1 + self._accept_draft(task, draft, output, now)
                output += rows[task]
            self._speculator.observe(rows, list(kept.values()))
            self._runtime.settle(list(kept.values()))
        except Error as error:
            for task in [task for task in drafts if task.slot is None]:
                self.slots.clear(slots.pop(task))
            self._recover(list(slots), error)
            return
        finally:
            self.step_began = None
        self._failed_steps, seconds = 0, self._clock() - began
        for task, count in kept.items():
            slots[task].history.tokens.extend(pieces[task][:count])
            task.computed += count
        self.slots.free_tokens -= sum(kept.values())
        self._count(sum(kept.values()), 0, seconds)
        self._speculator.learn(kept, output - len(drafts), seconds)

    def _accept_draft(self, task: Task, draft: list[int], output: int, now: float) -> int:
        """Sample row after row while the draft agrees. Returns how much of it did."""
        task.drafted += len(draft)
        self.metrics.drafted_tokens += len(draft)
        for right in range(len(draft) + 1):
            if task.request.grammar is None or self._constrain(task):
                self._accept(task, None, output + right, now)
            if task.slot is None or draft[right : right + 1] != [task.tokens[-1]]:
                break
            task.accepted += 1
            self.metrics.accepted_tokens += 1
        return right

    def _after_chunk(self, task: Task, rows: int, output: int, began: float, now: float) -> None:
        assert task.slot is not None
        history, end = task.slot.history, task.computed
        if task.logits is not None:
            task.logits[end - rows : end] = self._runtime.logits()[output : output + rows]
        if task.first_token_at is None:
            self._report_progress(task, now)
        if end + TEMPLATE_TOKENS < len(task.tokens) and rows > self._limits.chunk // 4:
            self._replies_alone_until = now + (now - began) * DECODE_SHARE
        last = history.checkpoints[-1].length if history.checkpoints else 0
        if task.stops[:1] == [end] or last + CHECKPOINT_SPACING <= end < task.prompt_length:
            task.stops = [stop for stop in task.stops if stop > end]
            self.cache.checkpoint(task.slot.id, history)
        self.changed = self.changed or bool(self.waiting)
        if end == len(task.tokens) and not task.limit:
            self._finish(task, "limit")

    def _constrain(self, task: Task) -> bool:
        assert task.request.grammar is not None
        try:
            task.sampler.allow(task.request.grammar.mask())
        except Exception as error:
            self._fail(task, _grammar_error(error))
            return False
        return True

    def _accept(self, task: Task, token: int | None, output: int, now: float) -> None:
        request = task.request
        if task.first_token_at is None:
            task.first_token_at = now
        try:
            if token is None:
                # Where the step could not sample it, sampling it alone says what is wrong.
                token = self._runtime.sample(output, task.sampler)
            if token in task.end_ids:
                self._finish(task, "end", token)
                return
            if request.grammar is not None and request.grammar.accept(token) is False:
                raise UsageError("the grammar cannot follow the reply any further; simplify it")
            text = task.decoder.push(token)
        except Exception as error:
            self._fail(task, _grammar_error(error))
            return
        task.tokens.append(token)
        self.metrics.generated_tokens += 1
        logprobs = None if request.logprobs is None else Logprobs(*task.sampler.logprobs())
        self._mail.append((task, Token(token, text, logprobs)))
        if task.decoder.stopped:
            self._finish(task, "stop")
        elif len(task.tokens) - task.prompt_length == task.limit:
            self._finish(task, "limit" if task.limit == request.max_tokens else "context")

    def _count(self, replies: int, prompt_rows: int, seconds: float) -> None:
        metrics = self.metrics
        if prompt_rows:
            metrics.prompt_tokens += prompt_rows
            metrics.prompt_s += seconds
            metrics.prefill_tps = metrics.prompt_tokens / max(metrics.prompt_s, 1e-9)
        else:
            metrics.decode_steps += 1
            metrics.decode_s += seconds
            self._recent_rows = self._recent_rows * RATE_DECAY + replies
            self._recent_s = self._recent_s * RATE_DECAY + seconds
            metrics.decode_tps = self._recent_rows / max(self._recent_s, 1e-9)

    def _recover(self, tasks: list[Task], error: Error) -> None:
        """The runtime has forgotten the step's sequences. All others are sound.

        A stall is no fault of the requests, so their tokens are computed again.
        """
        self._failed_steps += 1
        if self._failed_steps == MAX_FAILED_STEPS:
            raise error
        if isinstance(error, StalledError):
            lost = sum(task.computed for task in tasks)
            log.warning(f"Computing {lost} tokens again, because a step stalled: {error}")
        for task in tasks:
            assert task.slot is not None
            self.slots.clear(task.slot)
            if isinstance(error, StalledError):
                self._requeue(task, task.slot)
                self.changed = True
            else:
                self._fail(task, error)

    def _report_progress(self, task: Task, now: float) -> None:
        assert task.slot is not None and task.started_at is not None
        done, seconds = max(task.computed, task.cached), now - task.started_at
        progress = PromptProgress(task.prompt_length, task.cached, done, seconds, task.slot.id)
        self._mail.append((task, progress))

    def _finish(self, task: Task, reason: Reason, end_token: int | None = None) -> None:
        event = task.finished(reason, end_token, self._clock())
        if task.slot is not None and task.logits is None:
            self._ended.append(task.slot)
        self._end(task, event)

    def _fail(self, task: Task, error: Error) -> None:
        # Its frames may refer to saved bytes, which would then count against the budget.
        self._end(task, Failed(error.with_traceback(None)))

    def _end(self, task: Task, event: Finished | Failed) -> None:
        self._leave(task)
        self._mail.append((task, event))
        self.changed = True

    def _leave(self, task: Task) -> None:
        if task.slot is None:
            self.waiting.remove(task)
        else:
            self.running.remove(task)
            self.slots.release(task.slot)
        if task.parked is not None:
            task.parked.held = False
        task.slot = task.parked = None
        if self._speculator is not None:
            self._speculator.forget(task)


def _grammar_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    return UsageError(f"the grammar failed ({error!r}); simplify it")
