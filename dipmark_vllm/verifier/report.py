"""The HTML report and the verifier's page, which are made of the same templates."""

import base64
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dipmark_vllm.display import counted
from dipmark_vllm.verifier import wording
from dipmark_vllm.verifier.section import Section
from dipmark_vllm.verifier.summary import Summary


@cache
def _templates() -> Environment:
    loader = PackageLoader("dipmark_vllm.verifier")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.globals.update(wording=wording, counted=counted)
    templates.filters["data_url"] = _data_url
    return templates


def report_page(summary: Summary, sections_html: Iterable[str]) -> Iterator[str]:
    """A page that loads nothing and runs nothing, in pieces."""
    return _templates().get_template("report.html").generate(summary=summary, sections_html=sections_html)


def section_html(section: Section) -> str:
    return _render("section.html", section=section)


def summary_html(summary: Summary) -> str:
    return _render("summary.html", summary=summary)


def verifier_page(nonce: str, *, needs_key: bool, allow_tokens: bool, has_model: bool) -> str:
    return _render(
        "verifier.html", nonce=nonce, needs_key=needs_key, allow_tokens=allow_tokens, has_model=has_model
    )


def _render(name: str, **values: Any) -> str:
    page = _templates().get_template(name).render(**values)
    return page.encode(errors="replace").decode()  # a text or a file's name may hold half a surrogate pair


def _data_url(text: str, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode(errors='replace')).decode()}"
