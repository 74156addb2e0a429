"""Collects the problems of a process."""

import asyncio
from collections import Counter

from livesub.app.service_container import WORKER_SERVICES
from livesub.bus.base import Bus
from livesub.runtime import metrics
from livesub.runtime.health import Component, HealthCheck, Problem

POLL_INTERVAL_S = 0.25


class HealthMonitor:
    def __init__(self, bus: Bus, watches_services: bool) -> None:
        self._bus, self._watches_services = bus, watches_services
        self._seen_services: set[str] = set()
        self.checks: list[HealthCheck] = []

    def list_problems(self) -> list[Problem]:
        problems = [problem for check in self.checks for problem in check()]
        if outage := self._bus.outage:
            return [Problem(Component.BUS, outage), *problems]
        if self._watches_services:
            self._seen_services |= (services := self._bus.list_served_names() & {*WORKER_SERVICES})
            missing = sorted(self._seen_services - services)
            problems += [Problem(Component.SERVICE, f"no {service} service is running") for service in missing]
        return problems

    async def update_metrics(self) -> None:
        """Run until cancelled."""
        while True:
            counts = Counter(problem.component for problem in self.list_problems())
            for component in Component:
                metrics.PROBLEMS.labels(component).set(counts[component])
            await asyncio.sleep(POLL_INTERVAL_S)
