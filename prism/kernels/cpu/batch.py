"""The order of work that the kernels for many tokens share."""

from collections.abc import Iterator
from dataclasses import dataclass

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import BatchKernel, PanelLayout, Share
from prism.kernels.emit import F32, Pointer, Value

_TOTALS_BYTES = 128 << 10  # of one item, which stay in the L2 cache


@dataclass(frozen=True)
class BlockedKernel(BatchKernel):
    """An item takes all its rows past a few columns, whose activations stay in the L1 cache, before the next few."""

    layout: PanelLayout
    """How the weights lie."""

    @property
    def most_rows(self) -> int:
        """The most rows in an item, in whole panels."""
        rows = self.layout.panel_rows
        return _TOTALS_BYTES // (4 * self.span * rows) * rows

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

    def write_results(self, code: CpuCode, share: Share, totals: Pointer, first: Value, count: Value) -> None:
        """Store totals that lie by panel, then by token, and then by row."""
        rows = self.layout.panel_rows
        lanes = code.target.lanes
        with code.loop(0, count) as token, code.loop(*share.panels) as panel:
            sums = totals + ((panel - share.panels[0]) * self.span + token) * rows
            for row in range(0, rows, lanes):
                share.store(first + token, panel * rows + row, (sums + row).load(lanes))

    def panels(
        self, code: CpuCode, share: Share, group: Value, distance: int, groups: int = 1
    ) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """A loop over the item's panels, which gives their number within it and their weights from `group` on.

        It also gives the weights to prefetch, whose turn comes `distance` panels later. A turn takes `groups` groups.
        """
        first, end = share.panels
        size = self.layout.group_bytes
        with code.loop(first, end) as panel:
            later = (panel + distance) * share.groups + group
            later = later.where(panel + distance < end, later - (end - first) * share.groups + groups)
            yield panel - first, share.weights + (panel * share.groups + group) * size, share.weights + later * size
