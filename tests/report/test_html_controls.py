"""Working the HTML report by keyboard, mouse and touch, in headless Chromium."""

import shlex

import pytest
from playwright.sync_api import expect
from test_html import ODD, TIMELINE, browser_pages, full_result, marked_span, names, pixel, x_range

PEAK, QUARTER = "Predicted at the peak: 100.0 MiB", "Predicted at 25.0%: 55.0 MiB"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with browser_pages(tmp_path_factory) as open_page:
        yield open_page


@pytest.fixture(scope="module")
def page(opened):
    with opened(full_result()) as page:
        yield page


@pytest.fixture(scope="module")
def phone(opened):
    with opened(full_result(), width=380, has_touch=True, is_mobile=True) as page:
        yield page


def has_focus(page, selector):
    return page.evaluate("selector => document.activeElement.matches(selector)", selector)


def test_copy_is_the_first_tab_stop_and_a_table_or_a_chart_takes_one(page):
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == full_result().next_command
    page.focus("#tensors tbody tr")
    page.keyboard.press("Tab")
    assert has_focus(page, "#more")
    page.focus(TIMELINE)
    page.keyboard.press("Tab")
    assert has_focus(page, "#layers-0 tr")


def test_keys_pick_a_tensor_and_fold_and_pick_a_layer(page):
    page.focus("#tensors tbody tr")
    for key in ("ArrowDown", "Enter", "ArrowDown", "Tab"):
        page.keyboard.press(key)
    assert page.text_content("#tensors [aria-selected=true] .name") == ODD
    assert marked_span(page) == [50, 75]

    page.focus("#layers-0 tr")
    for key in ("ArrowLeft", "ArrowDown", "Space"):
        page.keyboard.press(key)
    assert names(page) == ["pool1_pad"]
    for key in ("Home", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert names(page) == ["conv2_block1_out"]
    page.locator("#stacked button").last.click()


def test_arrows_move_along_the_timeline_and_the_view_follows(page):
    page.press(TIMELINE, "ArrowLeft")
    assert page.inner_text("#moment-title") == QUARTER
    page.press(TIMELINE, "+")
    assert x_range(page) == [0, 50]
    page.press(TIMELINE, "End")
    assert (page.inner_text("#moment-op"), x_range(page)) == ("finish", [50, 100])
    page.click("#to-peak")
    assert page.inner_text("#moment-title") == PEAK
    page.click("#zoom-reset")


@pytest.mark.every_version
def test_zoom_heads_for_the_picked_moment_pans_and_has_a_smallest_range(page):
    page.mouse.click(*pixel(page, TIMELINE, 30, 50))
    expect(page.locator(TIMELINE)).to_have_attribute("aria-valuetext", QUARTER)
    page.click("#zoom-in")
    page.click("#zoom-in")
    assert x_range(page) == [12.5, 37.5]
    page.click("#pan-right")
    assert x_range(page) == [25, 50]
    for _ in range(3):
        page.press("#pan-left", "Enter")
    assert x_range(page) == [0, 25]
    for _ in range(6):
        page.press("#zoom-in", "Enter")
    assert x_range(page) == [24, 26]

    page.mouse.move(*pixel(page, TIMELINE, 24.4, 50))
    page.mouse.down()
    page.mouse.move(*pixel(page, TIMELINE, 24.6, 60), steps=3)
    page.mouse.up()
    assert x_range(page) == pytest.approx([23.5, 25.5], abs=0.05)
    page.click("#zoom-reset")


def test_after_back_the_filters_that_look_set_are_applied(page):
    page.fill("#search", "activations")
    page.check("#only-peak")
    page.locator("#lines input").first.uncheck()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    expect(page.locator("#only-peak")).to_be_checked()
    expect(page.locator("#tensors td.name")).to_have_text([ODD])
    assert page.input_value("#search") == "activations"
    assert page.locator("#lines input").first.is_checked()  # since its line is drawn again


@pytest.mark.every_version
def test_a_tap_on_the_timeline_stays(phone):
    phone.touchscreen.tap(*pixel(phone, TIMELINE, 30, 50))
    expect(phone.locator("#moment-title")).to_have_text(QUARTER)
    phone.tap("#zoom-in")
    assert (phone.inner_text("#moment-title"), x_range(phone)) == (QUARTER, [0, 50])


def test_a_phone_shows_every_cell_with_its_heading(phone):
    off_screen = (
        "all => all.filter(each => each.getBoundingClientRect().right > 380).map(each => each.outerHTML)"
    )
    assert phone.eval_on_selector_all("td, th, button", off_screen) == []
    heading = "cell => getComputedStyle(cell, '::before').content"
    assert "Fits" in phone.eval_on_selector("#plans td:last-child", heading)
    assert "In tolerance" in phone.eval_on_selector("#verification td:last-child", heading)


def test_a_command_wraps_only_between_flags(phone):
    lines_of_each_flag = """code => {
        const walker = document.createTreeWalker(code, NodeFilter.SHOW_TEXT), counts = [];
        while (walker.nextNode()) {
            for (const found of walker.currentNode.data.matchAll(/--learning-rate-schedule a-b/g)) {
                const range = new Range();
                range.setStart(walker.currentNode, found.index);
                range.setEnd(walker.currentNode, found.index + found[0].length);
                counts.push(range.getClientRects().length);
            }
        }
        return counts;
    }"""
    assert phone.eval_on_selector("#next code", lines_of_each_flag) == [1] * 6
