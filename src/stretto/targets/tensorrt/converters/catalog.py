"""Lists the ops that have a converter."""

from stretto.targets.tensorrt.converters.registry import CONVERTERS


def converted_ops() -> dict[str, list[str]]:
    """The names of the converted ops by family, both sorted. Users' own are in the family "custom"."""
    families: dict[str, list[str]] = {}
    for op, converter in CONVERTERS.items():
        module = getattr(converter.function, "func", converter.function).__module__
        own = module.startswith("stretto.")
        families.setdefault(module.rpartition(".")[2] if own else "custom", []).append(str(op))
    return {family: sorted(names) for family, names in sorted(families.items())}
