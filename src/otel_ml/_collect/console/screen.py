"""Follows a terminal's cursor just far enough to tell lines from redrawn progress bars."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass

LINE_CHARS = 16 << 10
MAX_ROWS = 200
STILL_NS = 1_000_000_000
BAR_EVERY_NS = 30_000_000_000
# A display that has not gone back up for this long is over once the output moves on.
DISPLAY_OVER_NS = 10_000_000_000

_MOVES = "ABCDEFGHJKf"
_MOVE = re.compile(rf"\n|\x1b\[([0-9]{{0,9}})(?:;[0-9]{{0,9}})?([{_MOVES}])")
# Colours, titles, links and every other code that moves nothing.
_NO_MOVE = re.compile(
    rf"\x1b(?:\[[0-?]{{0,64}}[ -/]{{0,4}}(?![{_MOVES}])[@-~]"
    rf"|\[[<-?][0-?]{{0,64}}[{_MOVES}]"
    r"|[\]PX^_][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"
    r"|[ -/]{0,4}[0-OQ-WYZ\\`-~])"
)
_OPEN_CODE = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}|[\]PX^_][^\x07\x1b\n]{0,2048}\x1b?|[ -/]{0,4})\Z"
)
_OPEN_CODE_CHARS = 2_052
_CONTROLS = re.compile(r"[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]+")
_BACKSPACES = re.compile(r"(\x08+)")
_NOT_LETTERS = re.compile(r"[\W\d_]+")


@dataclass(slots=True)
class ScreenRow:
    text: str = ""
    changed_ns: int = 0
    is_cut: bool = False
    is_redrawn: bool = False
    shown: str | None = None  # The text that was last passed on,
    shown_ns: int = 0  # and when. Before that, when the row appeared.


class Screen:
    """Holds the rows that the cursor may come back to, and passes on the others.

    Unlike on a terminal, writing into a row ends it there, so no piece of an older text is left.
    `show(row, unfinished)` is told whether more may yet be added to the row's last word.
    """

    def __init__(self, show: Callable[[ScreenRow, bool], None]) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open_code = ""
        self._rows = [ScreenRow()]
        self._row = self._column = 0
        self._height = 1  # Of the display that is being redrawn.
        self._now_ns = self._went_up_ns = 0
        self.moves = 0  # So far: a measure of the work done.

    def feed(self, data: bytes, time_ns: int) -> None:
        self._now_ns = time_ns
        text = self._open_code + self._decoder.decode(data)
        self._open_code = ""
        if "\x1b" in text:
            if code := _OPEN_CODE.search(text, max(0, len(text) - _OPEN_CODE_CHARS)):
                text, self._open_code = text[: code.start()], code[0]
            text = _NO_MOVE.sub("", text)
        position = 0
        for move in _MOVE.finditer(text):
            self._print(text[position : move.start()])
            position = move.end()
            self.moves += 1
            if move[2]:
                self._obey(move[2], int(move[1] or 0))
            else:
                self._line_feed()
        self._print(text[position:])

    def tick(self, time_ns: int) -> None:
        """Passes on new words that stand still, and now and then a bar that keeps changing."""
        self._now_ns = time_ns
        for row in self._rows:
            if not row.text or row.text == row.shown:
                continue
            is_still = abs(time_ns - row.changed_ns) >= STILL_NS
            is_due = abs(time_ns - row.shown_ns) >= BAR_EVERY_NS
            if is_due or (is_still and _has_new_words(row)):
                self._pass_on(row, unfinished=row is self._rows[self._row])

    def flush(self) -> None:
        """Passes on all that is held, and starts afresh."""
        for row in self._rows:
            if row.text:
                self._pass_on(row, unfinished=row is self._rows[self._row])
        self._decoder.reset()
        self._open_code = ""
        self._rows = [ScreenRow()]
        self._row = self._column = 0

    def break_off(self) -> bool:
        """Like `flush`, where the current line's rest is lost. Returns whether that one is kept."""
        current = self._rows[self._row]
        if not current.is_cut:
            current.text = ""
        self.flush()
        return current.is_cut

    def _print(self, text: str) -> None:
        if not text:
            return
        text = _CONTROLS.sub("", text)
        # Of the states between carriage returns, only the last one that has text counts.
        last_return = text.rfind("\r", 0, len(text.rstrip("\r\b")))
        if last_return >= 0:
            if text[:last_return].strip("\r\b"):
                self._rows[self._row].is_redrawn = True
            text, self._column = text[last_return + 1 :], 0
        text, carriage_return, _ = text.partition("\r")
        for piece in _BACKSPACES.split(text) if "\b" in text else [text]:
            self.moves += 1
            if piece.startswith("\b"):
                self._column = max(0, self._column - len(piece))
            elif piece:
                self._write(piece)
        if carriage_return:
            self._column = 0

    def _write(self, text: str) -> None:
        row = self._rows[self._row]
        if self._column < len(row.text):
            row.is_redrawn = True
        if not row.shown_ns:
            row.shown_ns = self._now_ns
        whole = row.text[: self._column].ljust(self._column) + text
        row.text, row.is_cut = whole[:LINE_CHARS], len(whole) > LINE_CHARS
        row.changed_ns = self._now_ns
        self._column = len(row.text)

    def _obey(self, code: str, number: int) -> None:
        count = number or 1
        if code in "AF":
            self._go_up(count)
        elif code in "BE":
            self._row = min(self._row + count, len(self._rows) - 1)
        elif code == "C":
            self._column = min(self._column + count, LINE_CHARS)
        elif code == "D":
            self._column = max(0, self._column - count)
        elif code == "G":
            self._column = min(count - 1, LINE_CHARS)
        elif code == "K":
            self._erase(self._rows[self._row], 0 if number else self._column)
        elif code == "J" and number == 0:
            self._erase(self._rows[self._row], self._column)
            for row in self._rows[self._row + 1 :]:
                self._erase(row, 0)
                self.moves += 1
        elif code in "Hf" and self._rows[self._row].text:
            self._line_feed()  # Where the screen's top is cannot be known from here.
        if code in "EF":
            self._column = 0

    def _erase(self, row: ScreenRow, column: int) -> None:
        if column < len(row.text):
            row.text, row.is_cut, row.is_redrawn = row.text[:column], False, True
            row.changed_ns = self._now_ns

    def _go_up(self, count: int) -> None:
        # Rows that were passed on as ordinary lines turn out to be part of a display.
        missing = min(count - self._row, MAX_ROWS - len(self._rows))
        if missing > 0:
            self._rows[:0] = [ScreenRow(is_redrawn=True) for _ in range(missing)]
            self.moves += missing
        self._row = max(0, self._row - count)
        self._height = max(self._height, len(self._rows))
        self._went_up_ns = self._now_ns

    def _line_feed(self) -> None:
        row = self._rows[self._row]
        row.changed_ns = row.changed_ns or self._now_ns
        self._row, self._column = self._row + 1, 0
        if self._row < len(self._rows):
            return
        self._rows.append(ScreenRow())
        if abs(self._now_ns - self._went_up_ns) > DISPLAY_OVER_NS:
            self._height = 1
        while len(self._rows) > self._height:
            self._row -= 1
            self._pass_on(self._rows.pop(0), unfinished=False)

    def _pass_on(self, row: ScreenRow, *, unfinished: bool) -> None:
        is_wiped = (row.is_redrawn or unfinished) and not row.text.strip()
        if row.text != row.shown and not is_wiped:
            row.shown, row.shown_ns = row.text, self._now_ns
            self._show(row, unfinished)


def _has_new_words(row: ScreenRow) -> bool:
    """A slow bar stands still after each step, but only its numbers and its length change."""
    if row.shown is None:
        return True
    if not row.is_redrawn:
        return any(map(str.isalnum, row.text[len(row.shown) :]))
    return _NOT_LETTERS.sub("", row.text) != _NOT_LETTERS.sub("", row.shown)
