"""A real sampler, run for some frames of ten ticks."""

import math
import socket
from array import array

from fallow.model.samples.devices import METRICS
from fallow.model.samples.records import Ticks
from fallow.monitor.sampling.messages import Found, SamplerOptions
from fallow.monitor.sampling.supervisor import Supervisor
from fallow.probes.base import ProbeOptions


class Sampled:
    def __init__(self, frames=1, each_frame=lambda nth: None, **probes):
        supervisor = Supervisor(SamplerOptions(ProbeOptions(**probes)))
        self.events, ticks = [], []
        with socket.socket() as never:
            never.bind(("127.0.0.1", 0))
            never.listen()
            while len(ticks) < frames:
                assert supervisor.restarts == 0, self.events
                for event in supervisor.poll(never.fileno()):
                    self.events.append(event)
                    if isinstance(event, Found):
                        supervisor.choose(event.devices)
                    elif isinstance(event, Ticks):
                        ticks.append(event)
                        each_frame(len(ticks))
        supervisor.stop()
        self.devices, self.declined = supervisor.found.devices, supervisor.found.declined
        self._values = array("f", b"".join(frame.values for frame in ticks))

    def series(self, metric, gpu=0):
        return list(self._values[gpu * len(METRICS) + METRICS.index(metric) :: len(METRICS) * len(self.devices)])

    def known(self, metric, gpu=0):
        return [value for value in self.series(metric, gpu) if not math.isnan(value)]

    def last(self, kind):
        return [event for event in self.events if isinstance(event, kind)][-1]
