"""Evaluating a graph node by node, with its scans step by step."""


class Walk:
    """A subclass gives `_node`, which finds its operands' results in `_known`."""

    def __init__(self, dag):
        self._dag, self._known = dag, {}
        self._turns = {}  # of the scans that are running: the step, and the carries

    def of(self, nodes):
        for node in self._dag.back_to(self._known, nodes):
            if node not in self._known and self._dag[node].loops <= self._turns.keys():
                self._known[node] = self._node(node)
        return [self._known[node] for node in nodes]

    def _steps(self, node, op):
        """A scan's last carries, and the ys of each position."""
        dag, operands = self._dag, self._dag.operands(node)
        carries, ys = self.of(operands[: op.carries]), {}
        for step in range(op.length)[:: -1 if op.reverse else 1]:
            self._turns[op.loop] = step, carries
            results = self.of(operands[op.carries :])
            carries, ys[step] = results[: op.carries], results[op.carries :]
            self._known = {n: x for n, x in self._known.items() if op.loop not in dag[n].loops}
        self._turns.pop(op.loop, None)
        return carries, [ys[step] for step in sorted(ys)]
