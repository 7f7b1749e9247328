"""The compiled model that users hold."""

from stretto.runtime.report import Report
from stretto.runtime.runner import Runner


class CompiledModule(Runner):
    """A compiled model. Call it as you would the original; it computes no gradients."""

    @property
    def report(self) -> Report:
        """The engines, and each op that was left to PyTorch."""
        return self._program.report

    def extra_repr(self) -> str:
        return "\n".join(self.report.inputs)
