"""A tuning run's report as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Callable

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from formwork.server.extraction.counts import Counts
from formwork.server.tuning.report import Report

PAGE = "report.html"
_BINS = 6
_PLOTTED_FIELDS = 25
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tuning report: {{ name }}</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
  p { margin: .4rem 0; overflow-wrap: anywhere; }
  img { width: 29rem; max-width: 100%; vertical-align: top; }
  table { border-collapse: collapse; margin: 1rem 0; }
  th, td { padding: .15rem .8rem; border-bottom: 1px solid #ddd; text-align: right; }
  th:first-child, td:first-child { text-align: left; padding-left: 0; }
</style>
<h1>Tuning report: {{ name }}</h1>
{% for title, lines in sections.items() %}
<h2>{{ title }}</h2>
{% for line in lines %}<p>{{ line }}</p>
{% endfor %}
{% if loop.first %}<table>
{% for row in table %}{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in row %}<{{ tag }}>{{ cell }}</{{ tag }}>{% endfor %}</tr>
{% endfor %}</table>{% endif %}
{% for caption, image in plots.get(title, []) %}
<img alt="{{ caption }}" src="data:image/png;base64,{{ image }}">
{% endfor %}
{% endfor %}
</html>
"""


def page(report: Report) -> str:
    def plot(caption: str, draw: Callable[[Axes, Report], None]) -> tuple[str, str]:
        figure = Figure(figsize=(5.5, 3.8), layout="constrained")
        axes = figure.add_subplot(title=caption)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, report)
        figure.savefig(image := io.BytesIO(), format="png", dpi=150)
        return caption, base64.b64encode(image.getvalue()).decode()

    plots = {
        "Result": [plot("F1 on held-out rows", _fields)],
        "Review": [
            plot("Values that need no review", _passing),
            plot("Confidence and accuracy", _reliability),
        ],
        "What would help": [plot("Training loss", _losses)],
    }
    template = jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True)
    return template.render(
        name=report.folder.name, sections=report.sections(), table=report.table(), plots=plots
    )


def _fields(axes: Axes, report: Report) -> None:
    names = sorted(report.fields, key=lambda name: report.fields[name].expected)[-_PLOTTED_FIELDS:]
    comparison = report.comparison
    bars = [(f"Tuned, all {report.held_out_rows} rows", report.fields, "C0")]
    if comparison.rows:
        bars.append((f"Tuned, {comparison.rows} rows", comparison.after, "lightskyblue"))
        bars.append((f"Untuned, the same {comparison.rows}", comparison.before, "darkgrey"))
    for shift, (label, fields, colour) in zip((-0.28, 0, 0.28), bars, strict=False):
        scores = [fields.get(name, Counts()).f1 or 0 for name in names]
        axes.barh(np.arange(len(names)) + shift, scores, 0.28, label=label, color=colour)
    axes.set_yticks(range(len(names)), [name[:30] for name in names], parse_math=False)
    axes.set_xlim(0, 1)
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def _passing(axes: Axes, report: Report) -> None:
    precisions = np.linspace(0.5, 0.99, 50)
    axes.plot(precisions, [report.share_passing(each) for each in precisions])
    axes.axvline(report.precision, color="grey", linestyle=":")
    axes.set(xlabel="Certified precision", ylabel="Share of the values", ylim=(-0.02, 1.02))


def _reliability(axes: Axes, report: Report) -> None:
    ordered = np.array(sorted((each.confidence, each.right) for each in report.outcomes))
    means = np.array([part.mean(0) for part in np.array_split(ordered, _BINS) if len(part)]).reshape(-1, 2)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.plot(*means.T, marker="o")
    axes.set(xlabel="Confidence", ylabel="Share that is right")


def _losses(axes: Axes, report: Report) -> None:
    window = max(len(report.losses) // 30, 1)
    axes.semilogy(
        [np.mean(report.losses[max(end - window, 0) : end]) for end in range(1, len(report.losses) + 1)]
    )
    axes.set(xlabel="Step", ylabel="Loss for each token")
