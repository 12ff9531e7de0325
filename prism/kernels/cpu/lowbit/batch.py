"""The order of work in a look-up kernel for many tokens, whose tables would not fit any cache all at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import BatchKernel, Share
from prism.kernels.cpu.lowbit.lookup import LookupLayout
from prism.kernels.emit import F32, Pointer, Value

_TOTALS_BYTES = 128 << 10  # of one item, which stay in the L2 cache


@dataclass(frozen=True)
class LookupBatch(BatchKernel):
    """An item builds one group's tables in the L1 cache, and takes all its rows past them before the next group.

    The more rows it has, the less the tables cost.
    """

    layout: LookupLayout
    """How the weights lie."""

    @property
    def most_rows(self) -> int:
        """The most rows in an item."""
        return _TOTALS_BYTES // (4 * self.span)

    def fewest_shares(self, rows: int, columns: int) -> int:
        """As few as `most_rows` allows."""
        return -(-rows // self.most_rows)

    def write_zeroed_totals(self, code: CpuCode, share: Share) -> Pointer:
        """Room for a float32 for each token and each row of the item."""
        lanes = code.target.lanes
        totals = code.escaped(F32, self.most_rows * self.span)
        with code.loop(0, (share.panels[1] - share.panels[0]) * (self.layout.panel_rows * self.span), lanes) as at:
            (totals + at).store(code.zeros(F32, lanes))
        return totals

    def panels(
        self, code: CpuCode, share: Share, group: Value, distance: int
    ) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """A loop over the item's panels, which gives their number within it and their weights for one group.

        It also gives the weights whose turn comes `distance` panels later, to be prefetched.
        """
        first, end = share.panels
        size = self.layout.group_bytes
        with code.loop(first, end) as panel:
            later = (panel + distance) * share.groups + group
            later = later.where(panel + distance < end, later - (end - first) * share.groups + 1)
            yield panel - first, share.weights + (panel * share.groups + group) * size, share.weights + later * size
