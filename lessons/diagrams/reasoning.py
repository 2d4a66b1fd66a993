"""Lesson 20's diagram. Blue is the policy's own, and grey is given."""

from lessons.diagrams.canvas import BLUE, FAINT, GREY, ORANGE, Canvas


def passes() -> Canvas:
    canvas = Canvas(380, "Each token gets one pass through the layers. Written steps add more passes.")
    canvas.text(120, 66, "Answering at once", bold=True)
    canvas.text(490, 66, "Writing the running totals first", bold=True)
    columns = [(50, 140, ORANGE, "Answer:", "((7 + 4) + 2) + 5", "8?")]
    steps = [("<think>", "copy 7", "7"), ("7", "7 + 4", "1"), ("1", "1 + 2", "3"), ("3", "3 + 5", "8")]
    columns += [(262 + 124 * number, 84, BLUE, *step) for number, step in enumerate(steps)]
    for x, width, color, read, work, written in columns:
        middle = x + width / 2
        canvas.box(x, 88, width, 30, color, written)
        canvas.box(x, 146, width, 104, GREY, work, "all layers")
        canvas.box(x, 278, width, 30, BLUE, read)
        canvas.arrow((middle, 275), (middle, 253))
        canvas.arrow((middle, 143), (middle, 121))
    for x, width, *_ in columns[1:-1]:
        edge = x + width
        canvas.arrow((edge + 3, 103), (edge + 18, 103), (edge + 18, 293), (edge + 37, 293), color=BLUE)
    canvas.text(120, 342, "Three additions must fit\nbefore the next token.", FAINT)
    canvas.text(
        490,
        342,
        "One addition in each pass. Its result leaves the top layer as a token,\n"
        "and enters the bottom layer of the next pass.",
        FAINT,
    )
    return canvas
