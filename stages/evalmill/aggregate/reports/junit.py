"""JUnit XML: a suite for each variant, and a test case for each result."""

from collections.abc import Mapping
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.sax.saxutils import quoteattr

from evalmill.aggregate.layout import counted, one_line, printable
from evalmill.aggregate.reports.rows import Row, row_name, stream_rows, why
from evalmill.aggregate.run import Run
from evalmill.aggregate.side import Side

_TEXT_LENGTH = 4000


def write(run: Run, file: BinaryIO) -> None:
    summary = run.summary
    suites = [_counts(variant, summary) for variant in summary["variants"]]
    totals = {key: sum(suite[key] for suite in suites) for key in ("tests", "failures", "errors", "skipped")}
    file.write(
        b'<?xml version="1.0" encoding="utf-8"?>\n' + _opening("testsuites", {"name": "evalmill", **totals})
    )
    for variant, counts in zip(summary["variants"], suites, strict=True):
        file.write(_opening("testsuite", {"name": variant["variant"], **counts}))
        file.write(_line(_properties(variant, summary)))
        for row in stream_rows(Side(run.path, variant["variant"])):
            file.write(_line(_case(row, summary)))
        if variant["pending"]:
            file.write(_line(_pending(variant, summary)))
        file.write(b"</testsuite>\n")
    file.write(b"</testsuites>\n")


def _counts(variant: Row, summary: Row) -> dict[str, int]:
    pending = int(variant["pending"] > 0)
    skipped = pending * summary["stopped_early"]
    return {
        "tests": variant["total"] - variant["pending"] + pending,
        "failures": variant["failed"],
        "errors": variant["errors"] + pending - skipped,
        "skipped": skipped,
    }


def _properties(variant: Row, summary: Row) -> Element:
    values = {key: variant[key] for key in ("pass_rate", "interval", "pending", "cost_usd", "stand_in")}
    values |= {
        gate["gate"]: gate["message"] for gate in summary["gates"] if gate["variant"] == variant["variant"]
    }
    properties = Element("properties")
    for name, value in values.items():
        SubElement(
            properties, "property", name=name, value="unknown" if value is None else one_line(str(value))
        )
    return properties


def _case(row: Row, summary: Row) -> Element:
    group = ".".join(filter(None, (row["variant"], row["category"])))
    case = Element("testcase", name=one_line(row_name(row, summary)), classname=one_line(group))
    if row["latency_s"] is not None:
        case.set("time", f"{row['latency_s']:.3f}")
    if row["status"] != "passed":
        tag = "error" if row["status"] == "error" else "failure"
        finding = SubElement(
            case, tag, type=one_line(row["error_kind"] or "failed"), message=one_line(why(row), 300)
        )
        texts = {"Why": why(row), "Input": row["input"], "Expected": row["expected"], "Output": row["output"]}
        finding.text = "\n".join(
            f"{name}: {printable(text, _TEXT_LENGTH)}" for name, text in texts.items() if text
        )
    return case


def _pending(variant: Row, summary: Row) -> Element:
    """Pending tasks have no rows, and without this case an unfinished run could look all green."""
    case = Element("testcase", name="(pending)", classname=one_line(variant["variant"]))
    tag = "skipped" if summary["stopped_early"] else "error"
    SubElement(case, tag, message=f"{counted(variant['pending'], 'result')} pending")
    return case


def _opening(tag: str, attributes: Mapping[str, Any]) -> bytes:
    written = "".join(f" {name}={quoteattr(one_line(str(value)))}" for name, value in attributes.items())
    return f"<{tag}{written}>\n".encode()


def _line(element: Element) -> bytes:
    return tostring(element, encoding="unicode").encode() + b"\n"
