"""The HTML report. The verifier's page is made of the same templates."""

import base64
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from dipmark_vllm.display import counted
from dipmark_vllm.report import wording
from dipmark_vllm.report.section import Section
from dipmark_vllm.report.summary import Summary

_PACKAGE = "dipmark_vllm.report"


@cache
def _templates(package: str = _PACKAGE) -> Environment:
    loader = ChoiceLoader([PackageLoader(package), PackageLoader(_PACKAGE)])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.globals.update(wording=wording, counted=counted)
    templates.filters["data_url"] = _data_url
    return templates


def report_page(summary: Summary, sections_html: Iterable[str]) -> Iterator[str]:
    """A page that loads nothing and runs nothing, in pieces."""
    return _templates().get_template("report.html").generate(summary=summary, sections_html=sections_html)


def section_html(section: Section, has_scripts: bool = False) -> str:
    return render("section.html", section=section, has_scripts=has_scripts, is_nested=False)


def summary_html(summary: Summary) -> str:
    return render("summary.html", summary=summary)


def render(name: str, package: str = _PACKAGE, **values: Any) -> str:
    """A template of `package`, which may extend the report's."""
    page = _templates(package).get_template(name).render(**values)
    return page.encode(errors="replace").decode()  # a text or a file's name may hold half a surrogate pair


def _data_url(text: str, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode(errors='replace')).decode()}"
