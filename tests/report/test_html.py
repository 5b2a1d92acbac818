"""What the HTML report shows, in headless Chromium. A load costs seconds, so tests share pages."""

import io
import math
import re
import shlex
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from processes import memplan
from rich.console import Console

from memplan.detail import BatchPoint, Explanation, MemoryTimeline, Origin, Span, TensorLife
from memplan.report import sketches
from memplan.report.html import write_page
from memplan.report.page import Page
from memplan.report.wording import extra_time
from memplan.result import (
    Candidate,
    CurvePoint,
    Difference,
    KeptWhole,
    Lever,
    MaxBatch,
    Measurement,
    PlanReport,
    Result,
    ServerReport,
    StepMemory,
    TraceComparison,
)
from memplan.sizes import MIB, format_size

ODD = (
    """</script><script>window.ran=1</script><img src=x onerror="window.ran=1"><!-- 'q' [red] \\n\\ """
    "${x} @{x} $$x^2$$ {{7*7}} &amp; 层Ωя"
)
TIMELINE, CURVE = "#timeline-chart", "#curve-chart"
TINY_MODEL = """
import keras

def build():
    return keras.Sequential([keras.Input((1,)), *(keras.layers.Dense(64, "tanh") for _ in range(8))])
"""
expect.set_options(timeout=30_000)


def tensor(name, size_mib, start, end):
    return TensorLife(
        name=name,
        layer=name,
        category="activations",
        dtype="float32",
        shape=[size_mib, 512, 512],
        size_bytes=size_mib * MIB,
        start=start,
        end=end,
        fate="kept",
    )


def timeline(peak_mib, tensors, ops=("begin", "rise", "top", ODD, "finish")):
    """Rises to its peak halfway, and falls again."""
    progress = [index / (len(ops) - 1) for index in range(len(ops))]
    sizes_bytes = [round((1 - abs(2 * share - 1)) * (peak_mib - 10) * MIB) for share in progress]
    return MemoryTimeline(
        progress=progress,
        ops=ops,
        bytes_by_category={"weights": [10 * MIB] * len(ops), "activations": sizes_bytes},
        in_use_bytes=[10 * MIB + size for size in sizes_bytes],
        backward_start=0.5,
        tensors=tensors,
        unlisted_tensors=0,
    )


def plan(name, peak_mib, **fields):
    peaks = dict.fromkeys(("tensor_peak_bytes", "predicted_peak_bytes", "required_bytes"), peak_mib * MIB)
    return PlanReport(**{"name": name, "checkpoint_nodes": [], "compute_overhead": 0.0} | peaks | fields)


def point(size_mib, overhead, nodes, flags=None):
    return CurvePoint(
        required_bytes=size_mib * MIB - 1,
        predicted_peak_bytes=size_mib * MIB - 1,
        compute_overhead=overhead,
        checkpoint_nodes=nodes,
        flags=flags,
    )


def measurement(device, measured_mib):
    error = measured_mib / 100 - 1
    return Measurement(
        device=device,
        predicted_peak_bytes=100 * MIB,
        measured_peak_bytes=measured_mib * MIB,
        error=error,
        within_tolerance=error < 0.05,
    )


def result(command, *plans, **fields):
    defaults = {"model": "net", "device": "cpu", "batch_size": 8, "trainable_parameters": 9, "warnings": []}
    return Result(**defaults | fields, command=command, plans=plans, resident_bytes=10 * MIB)


# The last of conv2's is gone by the peak, and conv3's gradient op has "conv2" inside its name.
LAYERED = [
    tensor("pool1_pad", 50, 0, 1),
    tensor("conv2_block1_out", 40, 0, 1),
    tensor("conv2_block2_out", 30, 0, 1),
    tensor("conv3_out/Conv2DBackpropInput", 20, 0, 1).model_copy(update={"layer": "conv3_out"}),
    tensor("conv2_block1_in", 5, 0, 0.25),
]
BY_LAYER = {each.layer: each.size_bytes for each in LAYERED[:4]}
CARD_NOTE = f"{ODD} offers 150.0 MiB: the driver takes the rest."


def full_result():
    """Has every section, and the odd name wherever a name can be."""
    tensors = [tensor("early", 30, 0, 0.25), tensor(ODD, 20, 0.5, 0.75), tensor("late", 10, 0.75, 1)]
    tensors += [tensor(f"small{index}", 1, 1, 1) for index in range(70)]
    step = StepMemory(peak_bytes=92 * MIB, tensor_peak_bytes=1, peak_op=ODD, timeline_bytes=[0, 92 * MIB, 0])
    span = Span(
        first_position=0, last_position=1, last_reader=ODD, last_reader_phase=ODD, is_live_at_peak=True
    )
    sizes = {"predicted_peak_bytes": MIB, "required_bytes": MIB}
    return result(
        "train",
        plan("baseline", 200, timeline=timeline(200, LAYERED), peak_bytes_by_layer=BY_LAYER, fits=False),
        plan("node list", 130, checkpoint_nodes=["early", ODD], fits=False),
        plan(
            ODD,
            100,
            timeline=timeline(100, tensors),
            fits=True,
            peak_bytes_by_layer={ODD: 20 * MIB},
            peak_bytes_by_device={ODD: 100 * MIB, "GPU:1": 70 * MIB},
            why_not_split={ODD: ODD},
            kept_whole=[KeptWhole(name=ODD, kind=ODD, size_bytes=None)],
        ),
        model=ODD,
        warnings=[ODD, f"Run `memplan train {ODD}` with --no-xla."],
        card_bytes=150 * MIB,
        card_note=CARD_NOTE,
        next_command=["memplan", "train", ODD, *["--learning-rate-schedule", "a-b"] * 6],
        versions=ODD,
        data=ODD,
        losses=[1.0],
        budget_bytes=120 * MIB,
        tolerance=0.05,
        verified=True,
        measurements=[measurement(ODD, 102)],
        trace=TraceComparison(
            plan=ODD,
            start_bytes=10 * MIB,
            measured=step,
            predicted=step,
            matched_share=1,
            op=ODD,
            differences=[Difference(kind="tensors", op=ODD, measured_bytes=2, predicted_bytes=1)],
        ),
        curve=[
            point(60, 0.3, [ODD, "early"], ["--budget", "60MiB", "--no-split"]),
            point(100, 0.1, ["late"]),
            point(200, 0, []),
        ],
        by_batch=[
            BatchPoint(batch_size=size, baseline_peak_bytes=25 * size * MIB, plan_peak_bytes=12 * size * MIB)
            for size in (4, 8, 16)
        ],
        max_batch=MaxBatch(without_plan=4, without_plan_at_best=4, with_plan=9),
        checkpoint_candidates=[Candidate(name=ODD, layer=ODD, size_bytes=MIB, saved_step_share=0.1)],
        levers=[Lever(name=ODD, flags=[ODD], compute_overhead=0, fits=True, note=ODD, **sizes)],
        servers=[ServerReport(device=ODD, resident_bytes=MIB, predicted_peak_bytes=MIB)],
        why=[
            Explanation(
                tensor=tensors[1],
                plan=ODD,
                view_of=ODD,
                positions=2,
                spans=[span],
                readers=[ODD],
                fate="kept",
                reason=ODD,
            )
        ],
        origin=Origin(command_line=["memplan", "train", ODD], step_arguments=[ODD, "--batch-size", "8"]),
    )


def scalable_result(**fields):
    """Each example adds 25 MiB to the peak, or 12.5 under the plan. A tenth more than that is required."""
    plans = (
        plan("baseline", 200, required_bytes=220 * MIB, timeline=timeline(190, [])),
        plan("full plan", 100, required_bytes=110 * MIB),
    )
    by_batch = [
        BatchPoint(batch_size=size, baseline_peak_bytes=25 * size * MIB, plan_peak_bytes=25 * size * MIB // 2)
        for size in (6, 8, 12)
    ]
    defaults = {"budget_bytes": 120 * MIB, "by_batch": by_batch, "curve": [point(60, 0.3, [])]}
    return result("suggest", *plans, **defaults | fields)


@contextmanager
def browser_pages(tmp_path_factory):
    """Yields a function that opens a result's page. That fails on any console message, and on any request."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")

    @contextmanager
    def open_page(shown, width=1280, **options):
        path = tmp_path_factory.mktemp("page") / "report.html"
        write_page(shown, path)
        context = browser.new_context(
            viewport={"width": width, "height": 900},
            permissions=["clipboard-read", "clipboard-write"],
            **options,
        )
        page, problems, requests = context.new_page(), [], set()
        page.on(
            "console", lambda message: message.type in ("error", "warning") and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith("data:") or requests.add(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page
        context.close()
        assert (problems, requests) == ([], {path.as_uri()})

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield open_page


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with browser_pages(tmp_path_factory) as open_page:
        yield open_page


@pytest.fixture(scope="module")
def page(opened):
    with opened(full_result()) as page:
        yield page


def on_chart(page, chart, expression):
    """Evaluates JavaScript in which `view` is Bokeh's view of a chart."""
    view = f"Bokeh.index.roots.find(view => view.el.closest('{chart}'))"
    return page.evaluate(f"(view => {expression})({view})")


def pixel(page, chart, x, y):
    on_chart(page, chart, "view.el.scrollIntoView({block: 'center'})")
    box = "view.el.getBoundingClientRect()"
    return on_chart(
        page,
        chart,
        f"[{box}.x + view.frame.x_scale.compute({x}), {box}.y + view.frame.y_scale.compute({y})]",
    )


def x_range(page):
    return on_chart(page, TIMELINE, "[view.model.x_range.start, view.model.x_range.end]")


def marked_span(page):
    box = "view.model.center.find(each => each.type == 'BoxAnnotation')"
    return on_chart(page, TIMELINE, f"{box}.visible ? [{box}.left, {box}.right] : null")


def names(page):
    return page.locator("#tensors td.name").all_text_contents()


def test_the_page_leads_with_the_prediction_beside_its_measurement(page):
    assert page.inner_text("h1") == "Verified: the measured peak is within 5% of the prediction."
    figures = page.locator(".figure .label, .figure b").all_text_contents()
    assert figures[:4] == ["Predicted peak", "100.0 MiB", "Measured peak", "102.0 MiB"]


@pytest.mark.every_version
def test_the_baseline_the_plan_and_the_measurement_are_overlaid(page):
    lines = "view.model.renderers.filter(each => each.glyph.type == 'Line')"
    assert on_chart(page, TIMELINE, f"{lines}.map(line => Math.max(...line.data_source.data.y))") == [
        200,
        100,
        102,
    ]
    assert page.locator("#lines label").last.inner_text() == "Budget, 120.0 MiB"


@pytest.mark.every_version
def test_dragging_and_the_buttons_zoom(page):
    page.mouse.move(*pixel(page, TIMELINE, 20, 50))
    page.mouse.down()
    page.mouse.move(*pixel(page, TIMELINE, 60, 60), steps=3)
    page.mouse.up()
    assert x_range(page) == pytest.approx([20, 60], abs=0.5)
    expect(page.locator("#zoom-range")).to_contain_text("Showing")
    page.click("#zoom-reset")
    assert x_range(page) == [0, 100]
    page.click("#zoom-in")
    start, end = x_range(page)
    assert end - start == pytest.approx(50)
    page.click("#zoom-reset")


@pytest.mark.every_version
def test_hovering_shows_what_is_live(page):
    page.mouse.move(*pixel(page, TIMELINE, 30, 50))
    expect(page.locator("#moment-title")).to_have_text("Predicted at 25.0%: 55.0 MiB")
    assert page.locator("#moment-tensors span").all_text_contents() == ["early"]
    page.mouse.move(*pixel(page, TIMELINE, 80, 50))
    expect(page.locator("#moment-op")).to_have_text(ODD)
    assert page.locator("#moment-tensors span").all_text_contents() == [ODD, "late"]
    assert page.locator("#moment-tensors .entry").first.get_attribute("title") == ODD


@pytest.mark.every_version
def test_picking_a_point_shows_its_nodes_and_a_command_to_copy(page):
    assert page.text_content("#point-nodes") == "late"
    page.mouse.click(*pixel(page, CURVE, 60, 30))
    expect(page.locator("#point-count")).to_have_text("Nodes kept: 2")
    assert page.text_content("#point-nodes") == f"{ODD}\nearly"
    page.click("#curve .command button")
    copied = page.evaluate("navigator.clipboard.readText()")
    flags = "--batch-size", "8", "--budget", "60MiB", "--no-split"
    assert shlex.split(copied) == ["memplan", "train", ODD, *flags]


def test_a_point_warns_if_it_is_above_the_card_or_no_flags_repeat_it(page):
    def notes(size_mib, overhead):
        page.mouse.click(*pixel(page, CURVE, size_mib, overhead))
        expect(page.locator("#point-title")).to_have_text(f"Needs {size_mib}.0 MiB")
        return [page.is_visible(f"#point-{note}") for note in ("above", "repeats", "searches")]

    assert notes(200, 0) == [True, False, True]
    assert "above the 150.0 MiB that the card offers" in page.inner_text("#point-above")
    assert notes(60, 30) == [False, True, False]


def test_the_page_says_what_the_card_offers_and_puts_the_devices_first(page):
    assert page.text_content("#card-note") == CARD_NOTE
    sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert sections[:2] == ["verification", "split"]
    assert page.locator("#split td:last-child").all_text_contents() == ["100.0 MiB", "70.0 MiB"]


def test_the_layer_tree_agrees_with_the_terminal_and_lists_a_layers_tensors(page):
    console = Console(file=io.StringIO())
    sketches.layers(Page(console), full_result().plans[0], depth=2, top=9)
    printed = [line.split() for line in console.file.getvalue().splitlines()[3:]]
    rows = page.locator("#layers-0 tr:visible")
    shown = [text.split() for text in rows.all_inner_texts()]
    assert shown == [[words[-1], *words[:3]] for words in printed]
    assert shown[0] == ["conv2", "70.0", "MiB", "35%"]

    rows.first.click()
    assert names(page) == ["conv2_block1_out", "conv2_block2_out"]
    assert page.inner_text("#tensor-total").startswith("2 tensors (baseline): 70.0 MiB in all")
    page.click("#only-layer")
    assert len(names(page)) == len(LAYERED)
    rows.first.locator(".toggle").click()
    assert (rows.count(), len(names(page))) == (3, len(LAYERED))
    page.locator("#stacked button").last.click()


def test_a_search_prefers_whole_words_and_adds_up_its_rows(page):
    page.locator("#stacked button").first.click()
    page.fill("#search", "conv2")
    assert names(page) == ["conv2_block1_out", "conv2_block2_out", "conv2_block1_in"]
    total = "3 tensors (baseline): 75.0 MiB in all, of which 70.0 MiB is live at the peak."
    assert page.inner_text("#tensor-total") == total
    page.fill("#search", "backprop")
    assert names(page) == ["conv3_out/Conv2DBackpropInput"]
    page.fill("#search", "")
    page.locator("#stacked button").last.click()


def test_a_warning_shows_its_command_as_code(page):
    assert page.locator("#warnings code").all_text_contents() == [f"memplan train {ODD}", "--no-xla"]
    assert "`" not in page.text_content("#warnings")


def test_every_swatch_stands_out_from_the_page(page):
    colours = page.eval_on_selector_all(
        "#timeline, #moment-categories .swatch",
        "all => all.map(each => getComputedStyle(each).backgroundColor)",
    )
    background, *swatches = ([int(part) for part in re.findall(r"\d+", colour)] for colour in colours)
    assert page.locator("#moment-categories span").first.text_content() == "slack and scratch"
    assert min(math.dist(background, swatch) for swatch in swatches) > 80


def test_the_batch_chart_plots_what_is_required_and_marks_the_largest_sizes(opened):
    with opened(scalable_result()) as page:
        assert page.inner_text("#largest-batch") == (
            "Largest batch size that fits 120.0 MiB: about 4 without a plan, about 8 with this plan, "
            "about 16 with the smallest plan (30% more time)."
        )
        assert page.inner_text("#batch-readout").startswith(
            "Batch size 8 needs about 220.0 MiB without a plan"
        )
        labels = "view.model.center.filter(each => each.type == 'Label')"
        marks = f"{labels}.map(each => [each.text, each.x, each.y / view.model.y_range.end > 0.5])"
        assert on_chart(page, "#batch-chart", marks) == [["4", 4, True], ["8", 8, True], ["16", 16, True]]
        page.press("#batch-chart", "ArrowRight")
        assert page.inner_text("#batch-readout").startswith("Batch size 9 ")

        # This baseline's line stops short of its predicted peak, as in a result of the first release.
        assert page.inner_text("#moment-title") == "Predicted at 50.0%: 190.0 MiB"
        assert page.is_visible("#one-run")


def test_a_points_command_trains_with_that_points_plan(opened, tmp_path):
    (tmp_path / "net.py").write_text(TINY_MODEL)
    flags = "--batch-size", 8192, "--loss", "mse", "--optimizer", "sgd", "--device", "cpu", "--json"
    suggested = Result.model_validate_json(memplan("suggest", "net.py:build", *flags, cwd=tmp_path).stdout)
    with opened(suggested) as page:
        page.press(CURVE, "Home")
        page.press(CURVE, "ArrowRight")
        shown = page.inner_text("#point-title"), page.inner_text("#point-figures")
        page.click("#curve .command button")
        _, *words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    run = "--steps", 1, "--tolerance", "1000%", "--json"
    got = Result.model_validate_json(memplan(*words, *run, cwd=tmp_path).stdout).plans[-1]
    assert got.rerun_ops > 0
    assert shown == (
        f"Needs {format_size(got.required_bytes)}",
        f"Predicted peak {format_size(got.predicted_peak_bytes)}, for {extra_time(got)}.",
    )


def test_the_table_sorts_searches_and_pages(page):
    assert (names(page)[:3], len(names(page))) == (["early", ODD, "late"], 60)
    page.click("#more")
    assert len(names(page)) == 73
    page.click("th[data-key=size_bytes]")
    assert names(page)[0] == "small0"
    page.click("th[data-key=size_bytes]")
    page.fill("#search", "$$X^2 层")
    assert names(page) == [ODD]
    page.fill("#search", "")


@pytest.mark.every_version
def test_a_row_shows_its_span_on_the_timeline(page):
    rows = page.locator("#tensors tbody tr")
    rows.nth(1).click()
    rows.nth(0).hover()
    assert marked_span(page) == [0, 25]
    page.hover("#search")
    assert marked_span(page) == [50, 75]


@pytest.mark.every_version
def test_the_baseline_can_be_stacked_instead(page):
    page.locator("#stacked button").first.click()
    assert names(page) == [each.name for each in LAYERED]
    assert page.text_content("#moment-title") == "Predicted at the peak: 200.0 MiB"
    assert not page.is_visible("#one-run")
    page.locator("#stacked button").last.click()


def test_odd_names_stay_text(page):
    places = "title header #lines #stacked #tensors #why #plans #levers #candidates #kept-whole #verification"
    places += " #trace #training #servers #warnings #origin #split #layers-1 #not-split"
    for place in places.split():
        assert ODD in page.text_content(place), place
    assert shlex.split(page.text_content("#node-list code")) == [f"early,{ODD}"]
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    # Bokeh would interpret some of the name, so it gets none.
    charts = page.evaluate(
        "Bokeh.documents.map(each => JSON.stringify([...each.all_models].map(model => "
        "Object.values(model.attributes).filter(value => typeof value == 'string'))))"
    )
    assert [("Memory (MiB)" in each, "[red]" in each) for each in charts] == [(True, False)] + [
        (False, False)
    ] * 2


def test_the_script_formats_sizes_as_python_does(page):
    sizes_bytes = [0, 1023, 1024, MIB - 1, 3 * MIB + 77_777, 1024 * MIB - 1, 23_456_789_012]
    assert page.evaluate("sizes => sizes.map(formatSize)", sizes_bytes) == list(map(format_size, sizes_bytes))


def test_it_follows_the_dark_scheme_and_fits_a_phone(page):
    colour = "view.model.left[0].major_label_text_color"
    light = on_chart(page, TIMELINE, colour)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 380")
    page.wait_for_function(f"light => (view => {colour})(Bokeh.index.roots[0]) != light", arg=light)
    assert page.locator("#timeline-chart").bounding_box()["width"] > 300
    page.set_viewport_size({"width": 1280, "height": 900})


def test_without_a_trace_the_fullest_devices_peak_is_a_line(opened):
    trained = result(
        "train",
        plan("baseline", 100, timeline=timeline(100, [])),
        measurements=[measurement("GPU:0", 101), measurement("GPU:1", 110)],
        verified=False,
        losses=[math.nan],
        curve=[point(100, 0, [])],
    )
    with opened(trained) as page:
        assert page.locator("#lines label").all_text_contents() == [
            "Predicted: baseline",
            "Measured peak, 110.0 MiB",
        ]
        assert page.locator("#verification td:last-child").all_inner_texts() == ["yes", "no"]
        assert page.text_content("#curve .command code") == "--budget 100MiB"  # it has no origin


def test_a_cost_graph_that_does_not_fit_has_no_command(opened):
    plans = plan("baseline", 100, cost=10), plan("full plan", 60, cost=13)
    graph = result(
        "suggest",
        *plans,
        batch_size=None,
        can_train=False,
        budget_bytes=MIB,
        fits=False,
        curve=[point(60, 0.3, [])],
    )
    with opened(graph) as page:
        assert page.inner_text("h1") == "No plan fits 1.0 MiB."
        assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == [
            "plans",
            "curve",
            "origin",
        ]
        assert page.locator(".command").count() == 0


def test_the_page_of_17000_ops_is_under_5_mb(tmp_path):
    nodes = [
        f"gradient_tape/densenet201/conv{index}_block32_1_bn/batchnorm/mul_1/Mul" for index in range(17_000)
    ]

    def large(name, first):
        tensors = [tensor(node, 9, 0.1234567, 0.7654321) for node in nodes[first : first + 1500]]
        return plan(name, 100, checkpoint_nodes=nodes, timeline=timeline(100, tensors, nodes[-480:]))

    curve = [point(100 + index, 0.1, nodes[index::4]) for index in range(40)]
    write_page(
        result("suggest", large("baseline", 0), large("full plan", 1500), curve=curve), tmp_path / "a.html"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]
    assert (tmp_path / "a.html").stat().st_size < 5e6
