"""One model in a runtime, through the crashes that some inputs cause."""

from typing import Any

from optimizer.graph.proto.write import Skeleton
from optimizer.inputs.probes import Probe
from optimizer.runtime.backend import LoadOptions
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import BufferReuseError, CrashError, HangError


class Session:
    def __init__(
        self, runtime: Runtime, model: Skeleton, reuses_buffers: bool = True, must_reuse: bool = False
    ) -> None:
        """`must_reuse` is for a model that has to run as another one did."""
        self._runtime = runtime
        self._model = model
        self.reuses_buffers = reuses_buffers
        self._must_reuse = must_reuse
        self._is_open = False

    def open(self) -> None:
        """Load the model, in place of whatever the runtime holds. Random ops start their draws afresh."""
        self._runtime.load(self._model, LoadOptions(reuses_buffers=self.reuses_buffers))
        self._is_open = True

    def run(self, probe: Probe, patience: float = 1.0) -> dict[str, Any]:
        if not self._is_open:
            self.open()
        try:
            outputs = self._runtime.run(probe.feeds, patience)
        except (CrashError, HangError):
            self._is_open = False
            raise
        except BufferReuseError:
            # The runtime trusts the names, so whether it fails here is the luck of its memory plan.
            if self._must_reuse or not (probe.is_unequal and self.reuses_buffers):
                raise
            self.reuses_buffers = self._is_open = False
            return self.run(probe, patience)
        return dict(zip((info.name for info in self._model.proto.graph.output), outputs, strict=True))
