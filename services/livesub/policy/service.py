"""The policy service: reads a session's transcript log, and writes one language's commit log."""

from collections import defaultdict
from collections.abc import AsyncGenerator

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.policy.commit_log import end_abandoned_log
from livesub.policy.policy_worker import PolicyWorker
from livesub.runtime.admission import AdmissionController
from livesub.v1.messages_pb2 import Assignment, LogEnd, Progress


async def register_service(bus: Bus) -> None:
    admission_by_model = defaultdict[str, AdmissionController](lambda: AdmissionController(subjects.MT_ENGINE))
    await bus.register_handler(
        subjects.POLICY,
        Assignment,
        lambda assignment: PolicyWorker(bus, assignment, admission_by_model).run_assignment(),
    )
    await register_log_ending(bus)


async def register_log_ending(bus: Bus) -> None:
    """A gateway's process also serves this call, so that subscribers learn of a failure even if no policy runs."""

    async def end_log(request: LogEnd) -> AsyncGenerator[Progress]:
        await end_abandoned_log(bus, request)
        yield Progress()

    await bus.register_handler(subjects.POLICY_END, LogEnd, end_log)
