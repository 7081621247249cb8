"""The kernels that this process has asked for: each is compiled once, and loaded once into each GPU."""

import logging
import threading
from collections.abc import Iterable

from jaxflash._aot.kernel import Kernel
from jaxflash._aot.workers import Job, Urgency
from torch_bridge._runtime.direct.loading import Function
from torch_bridge._runtime.driver import Gpu

log = logging.getLogger("torch_bridge")

_lock = threading.RLock()
_jobs: dict[Kernel, Job] = {}
_functions: dict[tuple[Gpu, Job], Function] = {}
_groups: dict[tuple[Gpu, tuple[Kernel, ...]], "Kernels"] = {}


class Kernels:
    """Those of a step, in the order of their launches. `functions` is None until they are loaded."""

    def __init__(self, gpu: Gpu, kernels: Iterable[Kernel]) -> None:
        self.gpu, self._jobs = gpu, [*map(job_of, kernels)]
        self.functions: list[Function] | None = None
        self.has_looked_ahead = False  # Whether those of the step's other lengths have been requested.
        self._has_failed = False

    @staticmethod
    def of(gpu: Gpu, kernels: tuple[Kernel, ...]) -> "Kernels":
        with _lock:
            return _groups.get((gpu, kernels)) or _groups.setdefault((gpu, kernels), Kernels(gpu, kernels))

    @property
    def are_compiled(self) -> bool:
        return all(job.binary for job in self._jobs)

    def request(self, urgency: Urgency) -> None:
        for job in self._jobs:
            if not job.binary:
                job.request(urgency)

    def report_failure(self) -> None:
        """Says once that slower kernels go on serving, if one of these has failed in the background."""
        if not self._has_failed and (failed := next((job for job in self._jobs if job.failure), None)):
            self._has_failed = True
            name = failed.kernel.launch.name
            log.warning("The kernel %s did not compile, so a slower one serves:\n%s", name, failed.failure)

    def load(self, reason: str) -> None:
        """Waits for those that are not yet compiled, and says so with the `reason`."""
        if missing := {job.kernel.launch.name: None for job in self._jobs if not job.binary}:
            self.request(Urgency.NOW)
            log.warning("torch_bridge waits for %s to compile: %s.", ", ".join(missing), reason)
        binaries = [job.binary or job.wait() for job in self._jobs]
        with _lock:
            for job, binary in zip(self._jobs, binaries, strict=True):
                if (self.gpu, job) not in _functions:
                    _functions[self.gpu, job] = Function(self.gpu, binary)
            self.functions = [_functions[self.gpu, job] for job in self._jobs]


def job_of(kernel: Kernel) -> Job:
    """A new job has the binary at once if that is on disk. Else it does nothing until it is requested."""
    with _lock:
        return _jobs.get(kernel) or _jobs.setdefault(kernel, Job(kernel))
