"""What each technique adds: one workload, with them switched on one after another."""

from html import escape
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.launch import MODEL, launch
from benchmarks.runs import run
from formwork.server.bench.report import Report
from formwork.server.bench.workload import load_workload

STAGES = {
    "all off": ["--no-fused", "--no-coalesce", "--no-speculate"],
    "+ forced runs": ["--no-fused", "--no-speculate"],
    "+ drafts": ["--no-fused"],
    "+ fused layers and head": [],
}


def chart(title: str, reports: dict[str, Report]) -> str:
    fastest = max(report.docs_per_s for report in reports.values())
    shapes = [f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>']
    for index, (stage, report) in enumerate(reports.items()):
        top, width = 40 + 32 * index, round(320 * report.docs_per_s / fastest)
        label = f"{report.docs_per_s:.2f} ({report.tokens_per_pass:.1f} tokens a pass)"
        shapes += [
            f'<text x="12" y="{top + 17}">{stage}</text>',
            f'<rect x="190" y="{top}" width="{width}" height="24" fill="#3b6fb6"/>',
            f'<text x="{198 + width}" y="{top + 17}">{label}</text>',
        ]
    size = f'width="720" height="{48 + 32 * len(reports)}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([frame, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def main(
    workload: Path,
    model: str = MODEL,
    clients: int = 1,
    count: int | None = None,
    svg: Annotated[Path | None, typer.Option(help="Where to save a chart.")] = None,
) -> None:
    cases = load_workload(workload)[:count]
    reports = {}
    for stage, flags in STAGES.items():
        report = reports[stage] = run(launch("serve", model, *flags), cases, clients, busy=False).report
        print(
            f"{stage:24} {report.docs_per_s:.2f} documents/s, {report.tokens_per_pass:.2f} tokens a pass, "
            f"{report.valid} of {report.requests} valid, field accuracy {report.field_accuracy}",
            flush=True,
        )
    if svg:
        svg.write_text(chart(f"Valid documents a second: {workload.stem}, {clients} at a time", reports))


if __name__ == "__main__":
    typer.run(main)
