"""Tells the log of a worker's model outages and retries, at most once for each beat."""

import structlog

from ...protocol.status import OutageStatus
from ..observe.logs import Throttle

log = structlog.get_logger()

LONG = 10.0  # Seconds. Past this an outage is an error, which `rolloutd eval` shows too.


class OutageLog:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}  # Of each outage, at the last beat.
        self._throttle = Throttle(lines=1)

    def review(self, outages: list[OutageStatus], retries: int) -> None:
        before, self._seconds = self._seconds, {outage.endpoint: outage.seconds for outage in outages}
        for outage in outages:
            about = {"endpoint": outage.endpoint, "waiting": outage.waiting, "cause": outage.cause}
            if outage.endpoint not in before:
                log.warning("a model endpoint has an outage", **about)
            elif before[outage.endpoint] < LONG <= outage.seconds:
                log.error("a model endpoint's outage goes on, and calls wait for it", **about)
        for endpoint in before.keys() - self._seconds.keys():
            log.warning("a model endpoint's outage is over", endpoint=endpoint, seconds=round(before[endpoint]))
        if retries:
            self._throttle.warning("model calls were sent again", retries=retries)
