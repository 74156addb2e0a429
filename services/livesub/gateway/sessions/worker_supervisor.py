"""Assigns a session's workers, one asr and one policy per language, and reassigns any that is lost."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.session_store import update_session
from livesub.bus.session_watch import watch_updates
from livesub.errors import ConflictError, LivesubError, UnavailableError
from livesub.gateway.sessions.failover import OwnershipCheck
from livesub.gateway.sessions.status_writer import StatusWriter
from livesub.runtime.retry import Backoff
from livesub.runtime.tasks import TaskSet
from livesub.text.languages import VERBATIM, get_language_name
from livesub.v1.messages_pb2 import Assignment, LogEnd, Progress, Session, Verdict

log = logging.getLogger(__name__)

# How many chunks an input that is not live may be ahead of a worker. Both are far below the bus's retention.
MAX_ASR_BACKLOG, MAX_POLICY_BACKLOG = 3, 300
INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.05, 1.0
DELAY_PER_ENTRY_S = 3e-6
BACKOFF_RESET_S = 10  # An assignment that lasted this long resets the back-off.
MAX_START_ATTEMPTS = 3  # For a new session: the lease of a replica that has just died is still valid.

type VerdictCallback = Callable[[str, Verdict], None]


class WorkerSupervisor:
    """Identifies a worker by `asr`, or by its target language. Runs one task in `tasks` for each."""

    def __init__(
        self,
        bus: Bus,
        session: Session,
        status: StatusWriter,
        tasks: TaskSet,
        on_verdict: VerdictCallback | None,
        failover_timeout_s: float,
        verify_ownership: OwnershipCheck,
    ) -> None:
        self._bus, self.session, self._tasks, self._on_verdict = bus, session, tasks, on_verdict
        self._failover_timeout_s, self._verify_ownership = failover_timeout_s, verify_ownership
        self._status = status
        self.errors: dict[str, str] = {}  # Why each worker that is being reassigned was lost.
        self.asr_progress = Progress()
        self.stop_reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.commit_seqs: dict[str, int] = {}
        self.chunk_counts: dict[str, int | None] = {}  # Processed by each unfinished worker; None until it is ready.
        self.input_ended = self._started = False
        self.failures: dict[str, LivesubError] = {}
        self._state_changed, self._assignment_lock = asyncio.Event(), asyncio.Lock()

    async def start_workers(self, resume: bool) -> None:
        """Assign every worker. Unless `resume` is set, wait until their models are loaded."""
        self._started, known_langs = resume, self._status.record.langs
        langs = [*self.session.target_langs, *[VERBATIM] * self.session.has_source_log]
        for worker in [*[subjects.ASR] * (not self.session.timed_words), *langs]:
            # A language that was added while the session had no owner begins at the open sentence.
            joins = known_langs is not None and worker in self.session.target_langs and worker not in known_langs
            self._start_worker(worker, Assignment(resumes=resume, joins=joins))
        await self.wait_until(lambda: resume or None not in self.chunk_counts.values() or bool(self.failures))
        self.raise_first_failure()
        self._started = True

    async def follow_session_updates(self) -> None:
        async with contextlib.aclosing(watch_updates(self._bus, self.session)) as updates:
            async for session in updates:
                self.session = session
                self._start_missing_workers()

    def has_capacity(self, sent_count: int) -> bool:
        return all(
            count is None or sent_count - count <= (MAX_ASR_BACKLOG if worker == subjects.ASR else MAX_POLICY_BACKLOG)
            for worker, count in self.chunk_counts.items()
        )

    def has_processed(self, sent_count: int) -> bool:
        """Ignores the verbatim transcript's worker, since it seldom reports its progress."""
        workers = {subjects.ASR, *self.session.target_langs} & self.chunk_counts.keys()
        return all((self.chunk_counts[worker] or 0) >= sent_count for worker in workers)

    async def wait_until(self, predicate: Callable[[], bool]) -> None:
        """Wait until `predicate` is true. Raise if a task, the asr or every language has failed."""
        while True:
            if error := self._tasks.failure or self.failures.get(subjects.ASR):
                raise error
            if self.failures.keys() >= set(self.session.target_langs):
                self.raise_first_failure()
            if predicate():
                return
            self._state_changed.clear()
            await self._state_changed.wait()

    def raise_first_failure(self) -> None:
        if self.failures:
            raise next(iter(self.failures.values()))

    async def end_commit_log(self, lang: str, error_message: str) -> None:
        """Have the commit marked `last` appended, unless the policy worker has done so."""
        if not (await self._bus.get_last_message(subjects.get_commit_log(self.session.id, lang))).last:
            request = LogEnd(session_id=self.session.id, lang=lang, error=error_message)
            await self._bus.call_unary(subjects.POLICY_END, request, Progress, affinity=self._bus.holder)

    def _record_language(self, lang: str, has_worker: bool) -> None:
        record = self._status.record
        langs = self.session.target_langs if record.langs is None else record.langs
        record.langs = sorted({*langs, lang} if has_worker else {*langs} - {lang})
        self._status.changed.set()

    async def _record_asr_progress(self, progress: Progress) -> None:
        self.asr_progress, record = progress, self._status.record
        if (lang := progress.lang) and lang != (record.source_lang or self.session.source_lang):
            log.info("session %s: the language spoken is %s", self.session.id, get_language_name(lang))
            # Programs on NATS read it from the session.
            await update_session(self._bus, self.session.id, lambda session: setattr(session, "source_lang", lang))
            record.source_lang = lang
            self._status.changed.set()

    def _start_missing_workers(self) -> None:
        for lang in self.session.target_langs:
            if lang not in self.chunk_counts and lang not in self.failures and not self.input_ended:
                self._start_worker(lang, Assignment(joins=True))
        self._state_changed.set()

    def _start_worker(self, worker: str, assignment: Assignment) -> None:
        self.chunk_counts[worker] = 0 if assignment.resumes else None
        assignment.target_lang = "" if worker == subjects.ASR else worker
        task = self._tasks.start_task(self._supervise_worker(worker, assignment))
        task.add_done_callback(lambda _: self._state_changed.set())

    async def _supervise_worker(self, worker: str, assignment: Assignment) -> None:
        try:
            await self._retry_assignment(worker, assignment)
        except LivesubError as error:
            if worker != subjects.ASR and self._started:
                with contextlib.suppress(LivesubError):
                    await self.end_commit_log(worker, str(error))
            self.failures[worker] = error
        del self.chunk_counts[worker]
        self.errors.pop(worker, None)
        if worker in self.session.removed_langs:
            self._record_language(worker, has_worker=False)
        self._start_missing_workers()  # A removed language may have been added again.

    async def _retry_assignment(self, worker: str, assignment: Assignment) -> None:
        """Run the assignment, on another replica after each loss, until it has failed for the failover timeout."""
        backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        for attempt in itertools.count(1):
            started_at, initial_count = time.monotonic(), self.chunk_counts[worker] or 0
            try:
                if assignment.resumes:
                    await self._verify_ownership()
                return await self._run_assignment(worker, assignment)
            except (UnavailableError, ConflictError) as error:
                self.errors[worker] = str(error)
                progressed = (self.chunk_counts[worker] or 0) > initial_count
                if attempt == 1 or progressed or time.monotonic() - started_at > BACKOFF_RESET_S:
                    backoff.reset()
                    if self._started:
                        log.warning("session %s, %s: %s", self.session.id, worker, error)
                timed_out = backoff.elapsed_s >= self._failover_timeout_s
                if timed_out or (not self._started and attempt == MAX_START_ATTEMPTS):
                    raise
            assignment.resumes = self._started
            await asyncio.sleep(backoff.get_next_delay())

    async def _run_assignment(self, worker: str, assignment: Assignment) -> None:
        if entry_count := len(self.session.glossary) + len(self.session.blocklist):
            async with self._assignment_lock:  # Copying long lists for many workers at once would stall other sessions.
                await asyncio.sleep(entry_count * DELAY_PER_ENTRY_S)
        assignment.session.CopyFrom(self.session)
        assignment.checkpoint_key = bytes.fromhex(self._status.record.checkpoint_key)
        service = subjects.POLICY if assignment.target_lang else subjects.ASR
        async with contextlib.aclosing(self._bus.call_streaming(service, assignment, Progress)) as replies:
            async for progress in replies:
                if assignment.joins:
                    assignment.joins = False
                    self._record_language(worker, has_worker=True)
                self.errors.pop(worker, None)
                if worker == subjects.ASR:
                    await self._record_asr_progress(progress)
                for verdict in progress.verdicts:
                    self.stop_reasons[worker][verdict.stop_reason] += 1
                    if self._on_verdict:
                        self._on_verdict(worker, verdict)
                self.chunk_counts[worker] = max(self.chunk_counts[worker] or 0, progress.seq)
                self.commit_seqs[worker] = progress.commit_seq
                self._state_changed.set()
