"""Finds the disruption budgets that select a pod, without trying each budget on each pod."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuwarden.objects.pod import Workload
from gpuwarden.objects.records import Budget
from gpuwarden.objects.selectors import selects
from kubeio.objects import dig, listed, mapping

# A namespace and a label. With no key and value, any pod of that namespace.
_Mark = tuple[str, str, str]


class Budgets:
    def __init__(self, budgets: Sequence[Budget] = ()) -> None:
        needs = [list(_needs(budget)) for budget in budgets]
        uses = Counter(mark for each in needs for need in each for mark in need)
        self._by_mark: dict[_Mark, list[Budget]] = defaultdict(list)
        for budget, each in zip(budgets, needs, strict=True):
            rarest = min(each, key=lambda need: sum(map(uses.__getitem__, need)), default=None)
            for mark in rarest or [(budget.namespace, "", "")]:
                self._by_mark[mark].append(budget)

    def of(self, pod: Workload) -> Iterator[Budget]:
        for key, value in (*pod.labels.items(), ("", "")):
            candidates = self._by_mark.get((pod.namespace, str(key), str(value)), ())
            yield from (budget for budget in candidates if selects(budget.selector, pod.labels))


def _needs(budget: Budget) -> Iterator[list[_Mark]]:
    """A pod that it selects has one mark of each list."""
    for key, value in mapping(budget.selector, "matchLabels").items():
        yield [(budget.namespace, str(key), str(value))]
    for each in listed(budget.selector, "matchExpressions"):
        if dig(each, "operator") == "In":
            yield [(budget.namespace, str(dig(each, "key")), str(value)) for value in listed(each, "values")]
