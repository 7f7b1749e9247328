"""Draws a model's description as one page with no script, which needs nothing from the network."""

from importlib import resources
from typing import Any

import jinja2


def render(facts: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(facts)
