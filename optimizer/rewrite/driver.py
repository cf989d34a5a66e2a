"""Running passes over a model until they find nothing more, and keeping a record of what they did."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, NamedTuple

from optimizer.errors import MismatchError, OptError
from optimizer.graph import Model, Node, Refusal, Value
from optimizer.rewrite.apply import Change, FaultyPatchError, apply, mark_stale
from optimizer.rewrite.declare import Context, Pass, Rule
from optimizer.rewrite.guards import Wishes
from optimizer.rewrite.patch import Part, Patch
from optimizer.runtime.child import Runtime
from optimizer.shapes import all_facts, infer_model, infer_node
from optimizer.targets import Target

MAX_ROUNDS = 100
MAX_REWRITES_PER_NODE = 200


class Rewrite(NamedTuple):
    """One applied patch. Removed nodes and replaced values can still be computed through `Node.first_inputs`."""

    number: int
    pass_name: str
    rule: str
    node: str
    note: str
    added: list[Node]
    removed: list[Node]
    replaced: list[tuple[Value, Value]]
    rewired: Collection[tuple[Node, int]] = ()
    """If there are any, the only inputs that now read a replacement."""
    parts: Sequence[Part] = ()


class Miss(NamedTuple):
    rule: str
    node: str
    reason: str
    flag: str | None
    """The option that would lift the refusal."""
    opset: int | None
    op: str | None = None
    """The op or form that the rule would bring in, if that is what stands in its way."""


@dataclass(eq=False)
class Step:
    """A pass with its options, and its record."""

    definition: Pass
    options: Any
    is_asked_for: bool = False
    avoid: Collection[str] = ()
    """The ops and forms that its rules do not bring in."""
    applied: int = 0
    misses: dict[tuple[str, Node | str], Miss] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    swept_at: int = -1
    """The rewriter's clock when the last sweep began."""

    @property
    def missed(self) -> list[Miss]:
        """The near misses of the last sweep whose nodes are still there."""
        return [miss for (_, node), miss in self.misses.items() if isinstance(node, str) or node.alive]


class Rewriter:
    def __init__(
        self,
        model: Model,
        target: Target,
        runtime: Runtime,
        skip: Collection[str] = (),
        progress: Callable[[str], None] | None = None,
        shuffle: Random | None = None,
    ) -> None:
        """`shuffle` randomizes the worklist, so that tests can show that no rule depends on its order."""
        self.model = model
        self.log: list[Rewrite] = []
        self.faults: list[str] = []
        """Rules that raised or never settled. They cannot have harmed the graph, since rules do not change it."""
        self._new_context = partial(Context, model, target, runtime=runtime, shared={})
        self._target = target
        self._skip = set(skip)
        self._progress = progress
        self._shuffle = shuffle
        self._clock = 0
        self._refreshed_at = self._analysed_at = -1
        self._walked: tuple[int, list[Node]] = -1, []
        self._inferred_at = 0
        """The length of the log when all shapes were last inferred."""

    def settle(self, steps: Sequence[Step]) -> None:
        """Run the steps in turn until none has anything left to do."""
        for _ in self.rounds():
            for step in steps:
                self.sweep(step)

    def settle_afresh(self, steps: Sequence[Step]) -> None:
        """Settle, and again with shapes inferred anew, which is how a second run would see the result."""
        usable = [step for step in steps if step.definition.first_opset <= self.model.opset]
        for _ in self.rounds():
            self.settle(usable)
            if steps and len(self.log) > self._inferred_at:
                self._inferred_at, known = len(self.log), all_facts(self.model)
                infer_model(self.model)
                self._clock += all_facts(self.model) != known
        for step in steps:  # the others can only report near misses, for which once is enough
            self.sweep(step)

    def rounds(self) -> Iterator[None]:
        """Loop until a round changes nothing."""
        for _ in range(MAX_ROUNDS):
            before = self._clock
            yield
            if self._clock == before:
                return
        if self.log:
            self._give_up_on(self.log[-1].rule, f"still rewrote after {MAX_ROUNDS} rounds")

    def sweep(self, step: Step) -> None:
        """Try the pass's rules once on every node, and on whatever they make."""
        if step.swept_at == self._clock or step.definition.name in self._skip:
            return
        if self._progress:
            self._progress(step.definition.name)
        step.swept_at = self._clock
        step.misses.clear()
        if self._analysed_at != self._clock:
            self._analysed_at = self._clock
            self.model.analyses.clear()
        context = self._new_context(
            step.options, figures=step.figures, is_asked_for=step.is_asked_for, notes=step.notes
        )
        rules = [rule for rule in step.definition.rules if rule.name not in self._skip]
        self._sweep_nodes(step, [rule for rule in rules if rule.ops is not None], context)
        for rule in rules:
            if rule.ops is None:
                self.refresh_shapes()
                self._sweep_graphs(step, rule, context)

    def refresh_shapes(self) -> None:
        """Bring every inferred fact up to date."""
        if self._refreshed_at == self._clock:
            return
        for _ in self.rounds():
            for node in self._all_nodes():
                if node.stale:
                    self._refresh(node)
        self._refreshed_at = self._clock

    def _all_nodes(self) -> list[Node]:
        if self._walked[0] != len(self.log):
            self._walked = len(self.log), self.model.graph.walk()
        return self._walked[1]

    def _sweep_nodes(self, step: Step, rules: list[Rule], context: Context[Any]) -> None:
        nodes = self._all_nodes()
        if self._shuffle:
            nodes = self._shuffle.sample(nodes, len(nodes))
        by_op = {op: [rule for rule in rules if not rule.ops or op in rule.ops] for op in {node.op for node in nodes}}
        if not any(by_op.values()):
            return
        worklist, waiting = deque(nodes), set(nodes)
        limit = len(self.log) + MAX_REWRITES_PER_NODE * (len(nodes) + 50)
        while worklist:
            node = worklist.popleft()
            waiting.discard(node)
            if node.stale and node.alive:
                self._refresh(node)
            if (candidates := by_op.get(node.op)) is None:
                candidates = by_op[node.op] = [rule for rule in rules if not rule.ops or node.op in rule.ops]
            if candidates and node.alive and (change := self._try_rules(step, candidates, node, context)):
                again = [each for each in dict.fromkeys((*change.added, *change.readers)) if each not in waiting]
                worklist.extendleft(reversed(again))
                waiting.update(again)
                if len(self.log) > limit:
                    self._give_up_on(self.log[-1].rule, "never stopped rewriting")
                    return

    def _try_rules(self, step: Step, rules: list[Rule], node: Node, context: Context[Any]) -> Change | None:
        for rule in rules:
            if self.model.has_unfamiliar:
                self.model.matched = {node: None}
            try:
                patch = rule.function(node, context) if rule.takes_context else rule.function(node)
                if patch is not None and not isinstance(patch, Patch):
                    raise TypeError(f"it returned {type(patch).__name__}, not a Patch or None")
            except Exception as error:
                self._note_failure(step, rule, node, error)
            else:
                if patch is not None and (change := self._apply(step, rule, patch)):
                    return change
        return None

    def _sweep_graphs(self, step: Step, rule: Rule, context: Context[Any]) -> None:
        graphs = [self.model.graph]
        for graph in graphs:
            self.model.matched.clear()
            try:
                if not isinstance(proposals := rule.function(graph, context), Iterable):
                    raise TypeError(f"it returned {type(proposals).__name__}, and has to yield its patches")
                for proposal in proposals:
                    if isinstance(proposal, Refusal):
                        self._note_miss(step, rule, proposal, None)
                    elif isinstance(proposal, Patch):
                        self._apply(step, rule, proposal)
                    else:
                        raise TypeError(f"it yielded {type(proposal).__name__}, not a Patch or a Refusal")
                    self.model.matched.clear()
            except Exception as error:
                self._note_failure(step, rule, None, error)
            graphs += [subgraph for node in graph.nodes for subgraph in node.subgraphs]

    def _apply(self, step: Step, rule: Rule, patch: Patch) -> Change | None:
        label = patch.anchor.label if patch.anchor else patch.graph.proto.name
        patch.rule_names = rule.names
        try:
            mark = step.definition.name if step.definition.lowering else None
            change = apply(patch, mark, Wishes(self._target, step.avoid))
        except Refusal as refusal:
            self._note_miss(step, rule, refusal, patch.anchor)
            return None
        except FaultyPatchError as error:
            raise MismatchError(
                f"rule {rule.name} is wrong at node '{label}': {error}; pass --skip {rule.name}"
            ) from None
        if change is not None:
            self._clock += 1
            step.applied += 1
            rewired = [use for _, _, uses in patch.rewirings for use in uses]
            number, name = len(self.log) + 1, step.definition.name
            self.log.append(Rewrite(number, name, rule.name, label, patch.note, *change[:3], rewired, patch.parts))
        return change

    def _refresh(self, node: Node) -> None:
        node.stale = False
        self._clock += 1
        for value in infer_node(node):
            for reader, _ in value.uses:
                mark_stale(reader)

    def _note_miss(self, step: Step, rule: Rule, refusal: Refusal, root: Node | None) -> None:
        node = refusal.node or root
        label = node.label if node else self.model.graph.proto.name
        miss = Miss(rule.name, label, refusal.reason, refusal.flag or None, refusal.opset, refusal.op)
        step.misses[rule.name, node or refusal.reason] = miss

    def _note_failure(self, step: Step, rule: Rule, node: Node | None, error: Exception) -> None:
        if isinstance(error, Refusal):
            return self._note_miss(step, rule, error, node)
        if isinstance(error, OptError | MemoryError):
            raise error
        place = f" on node '{node.label}'" if node else ""
        fault = f"rule {rule.name} failed{place} and was not applied there: {type(error).__name__}: {error}"
        if fault not in self.faults:
            self.faults.append(fault)

    def _give_up_on(self, rule: str, why: str) -> None:
        self._skip.add(rule)
        self.faults.append(f"rule {rule} {why} and was switched off")
