"""The cap on open sandboxes, when a rollout asks for one while it holds another."""

from rolloutd.protocol import link
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.server.broker.permits import PermitDesk


class Capped:
    def __init__(self, cap):
        self.granted, self.refused = [], {}
        self.permits = PermitDesk(RuntimeSettings(max_open=cap), self._hear)

    def ask(self, permit, *holding, worker="w1"):
        self.permits.acquire(worker, link.Acquire(permit, link.Limited.OPEN, holding))

    def _hear(self, worker, grant):
        if grant == link.Grant(grant.permit):
            self.granted.append(grant.permit)
        else:
            self.refused[grant.permit] = str(grant)


def test_a_nested_wish_goes_before_older_ones():
    capped = Capped(2)
    for permit in (1, 2, 3):
        capped.ask(permit)
    capped.ask(11, 1)
    assert capped.granted == [1, 2]
    capped.permits.release("w1", 2)
    assert (capped.granted, capped.refused) == ([1, 2, 11], {})


def test_once_a_wish_was_nested_a_place_is_kept_for_the_next():
    capped = Capped(3)
    capped.ask(1)
    capped.ask(11, 1)
    capped.permits.release_all("w1")
    for permit in (2, 3, 4):
        capped.ask(permit)
    capped.ask(12, 2)
    assert capped.granted == [1, 11, 2, 3, 12]


def test_when_all_holders_wait_one_is_refused_and_the_other_goes_on():
    capped = Capped(2)
    capped.ask(1)
    capped.ask(2, worker="w2")
    capped.ask(11, 1)
    assert not capped.refused
    capped.ask(12, 2, worker="w2")
    assert list(capped.refused) == [12]
    assert "Raise --max-sandboxes" in capped.refused[12]
    capped.permits.release_all("w2")
    assert capped.granted == [1, 2, 11]
