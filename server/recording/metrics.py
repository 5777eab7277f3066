"""A recording's state as Prometheus metrics."""

from collections.abc import Iterable

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .writer import Writer


class RecordingCollector(Collector):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def collect(self) -> Iterable[Metric]:
        status = self._writer.status()
        yield CounterMetricFamily("rolloutd_recorded", "Rollouts written to the recording.", status.recorded)
        yield CounterMetricFamily("rolloutd_recording_lost", "Rollouts that could not be written.", status.lost)
        yield GaugeMetricFamily("rolloutd_recording_bytes", "Size of the recording.", status.bytes)
