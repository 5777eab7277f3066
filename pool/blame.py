"""Judges a worker's death: which of its requests get a strike, and which are suspects that must run apart."""

from .events import Evidence
from .state import Request, Worker

KILLS_REMEMBERED = 30.0  # Seconds.
DOUBTFUL_STRIKE = 1 / 8  # Not 0, or tasks that kill their workers unseen would shield each other for ever.


class Blame:
    """One for each environment."""

    def __init__(self) -> None:
        # Deaths that may have come from outside: when, and the requests.
        self._kills: list[tuple[float, set[str]]] = []

    def judge(
        self, worker: Worker, cause: str, evidence: Evidence, now: float
    ) -> tuple[list[Request], list[Request], Request | None]:
        """Count the death against the worker's open requests.

        Returns those that were executing, the other suspects, and the request that alone can be the cause, if any.
        """
        requests = [request for request in worker.running.values() if not request.ended]
        executing = [worker.running[attempt] for attempt in sorted(evidence.executing) if attempt in worker.running]
        explained = evidence.crashed and bool(executing)
        self._kills = [kill for kill in self._kills if now - kill[0] < KILLS_REMEMBERED]
        if not evidence.crashed:
            self._kills.append((now, {request.id for request in requests}))
        for request in requests:
            request.first_death_at = request.first_death_at if request.deaths else now
            request.deaths += 1
            request.unexplained_deaths += not explained

        sole = None
        if explained:
            for request in executing:
                request.strikes += 1
            sole = executing[0] if len(executing) == 1 else None
        elif len(worker.running) == 1 and requests:
            executing = [sole] = requests
            # Workers that were killed without this request point to a cause outside it.
            doubtful = not evidence.crashed and any(sole.id not in ids for _, ids in self._kills)
            sole.strikes += DOUBTFUL_STRIKE if doubtful else 1
        if sole and evidence.crashed:
            sole.crash = cause

        named = [request for request in executing if not request.ended]
        # The cause was in every one of the deaths, so it is among the requests that were in the most.
        most = 0 if explained else max((request.unexplained_deaths for request in requests), default=0)
        others = [each for each in requests if each.unexplained_deaths == most >= 2 and each not in named]
        return named, others, sole
