"""What has been fused in a model, as of its calls so far."""

from typing import NamedTuple

from torch import nn

from .fusion import check_model, fusions

_LAYERS = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class Group(NamedTuple):
    names: tuple[str, ...]
    operations: tuple[str, ...]


class Explanation(NamedTuple):
    """`left_out` has a reason for each convolution and norm that is in no group."""

    groups: list[Group]
    left_out: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"{len(self.groups)} fused groups"]
        lines += [f"  {', '.join(names) or 'the model'}: {', '.join(operations)}" for names, operations in self.groups]
        lines += [f"{len(self.left_out)} left out"] * bool(self.left_out)
        return "\n".join(lines + [f"  {name or 'the model'}: {reason}" for name, reason in self.left_out.items()])


def explain(model: nn.Module) -> Explanation:
    """Each fused group, and each convolution or norm that was left out, with the reason. Print it."""
    check_model("explain", model)
    modules = dict(model.named_modules())
    name_of: dict[nn.Module | None, str] = {module: name for name, module in modules.items()}
    layers = {name for name, m in modules.items() if isinstance(m, _LAYERS) or not any(m.children())}
    groups: dict[Group, None] = {}
    reasons: dict[str, str] = {}
    found = list(fusions(model))
    for report, witness in (call for fusion in found for call in list(fusion.seen)):
        for find in report.finders(model, witness):
            for steps in report.groups:
                names = [name_of.get(find(step)) for step in steps]
                if any(name is not None or not step.module for name, step in zip(names, steps)):
                    named = tuple(dict.fromkeys(name for name in names if name is not None and name in layers))
                    groups[Group(named, tuple(step.operation for step in steps))] = None
            for step, reason in report.left_out:
                if (name := name_of.get(find(step), None if step.module else "")) is not None:
                    reasons[name] = reason
    obstacles = [obstacle for fusion in found for obstacle in fusion.obstacles]
    otherwise = "; ".join(obstacles) or "no captured call has reached it" if found else "the model is not fused"
    taken = {name for group in groups for name in group.names}
    missed = (name for name, module in modules.items() if isinstance(module, _LAYERS) and name not in taken)
    return Explanation(list(groups), dict.fromkeys(missed, otherwise) | reasons)


def fused(model: nn.Module) -> list[tuple[str, ...]]:
    """The names of the modules in each group of several operations that the model has run fused so far."""
    check_model("fused", model)
    return list(dict.fromkeys(group.names for group in explain(model).groups if group.names and group.operations[1:]))
