"""The `choice` check: the letters that a reply to a multiple-choice question picks. Takes linear time."""

import re

from evalmill.errors import UsageError
from evalmill.judge.base import MET, Finding, NoAnswer, Rule, expected_of, listed, quoted
from evalmill.judge.textual import differs
from evalmill.records import Task, Trace

_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,4}|\\[()\[\]]|[*_`$\"“”]|</?(?:b|strong|answer)>")
_MARKER = re.compile(
    r"(?=[abcimor(\\答])(?:(?P<label>\banswers?[ \t]{0,3}(?:[:：=]|[-–—] )|答案[是为]?[:：]?)"
    r"|\\boxed|\b(?:answers?|(?:correct|best|right) (?:option|choice)|my choice)"
    r" (?:is|are|(?:would|must|should) be)\b:?|\bI (?:would )?(?:choose|pick|select)\b"
    r"|(?=(?:\b(?:option|choice) \(?|\()[A-Z]\)? is (?:the )?(?:correct|right|best)\b))",
    re.IGNORECASE,
)
_LETTER = re.compile(
    r"[\s:]{0,20}(?:(?i:option|choice|letter|(?:final )?answer)s? ?)?(?P<open>[(\[{<'（]{1,3} ?)?(?P<letter>[A-Za-z])"
    r"(?![A-Za-z0-9]|['’-][A-Za-z]|\.[A-Za-z]\b)(?P<close> ?[)\]}>'）]{1,3})?"
)
_JOINER = re.compile(r" ?(?:(?P<either>/|,? ?or\b)|,? ?(?:and\b|&)|,)")
_WORD_FOLLOWS = re.compile(r" (?!(?:because|since|as|is|and|or)\b)\w")
_CLAUSE_FOLLOWS = re.compile(r" (?!(?:because|since|as|are|and|or)\b)[a-z]")
_LABEL_ENDS = re.compile(r"[ \t]{0,20}(?:[.:\r\n]|[-–—] |\Z|is (?:the )?(?:correct|right|best|answer))")
_ONLY_PUNCTUATION = re.compile(r"[\s.]*\Z")


class Choice(Rule, frozen=True, kw_only=True):
    """Checks that the answer picks the expected letter."""

    kind = "choice"
    first: int | None = None
    """The number that stands for A, where expected values are numbers."""

    def _wanted(self, text: str) -> str:
        if self.first is not None and text.isdecimal() and len(text) < 3 and 0 <= int(text) - self.first < 26:
            return chr(ord("A") + int(text) - self.first)
        if letters := chosen_letters(text):
            return letters
        raise UsageError(
            f"The check 'choice' needs a letter as the expected value, not {quoted(text)}. "
            "If options are numbered, say which number is A: choice:first=0 or choice:first=1."
        )

    def admit(self, task: Task) -> None:
        for text in expected_of(task, self):
            self._wanted(text)

    def find(self, answer: str, task: Task, trace: Trace) -> Finding:
        found = chosen_letters(answer)
        if found is None:
            raise NoAnswer("The answer picks no option.")
        accepted = [self._wanted(text) for text in listed(task.expected)]
        return MET if found in accepted else differs(found, accepted)


def chosen_letters(text: str) -> str | None:
    """Return the letters that a text picks, sorted and in upper case, or None if it picks none."""
    if len(text) == 1:
        return text.upper() if text.isascii() and text.isalpha() else None
    text = _MARKUP.sub("", text).strip()
    chosen, labelled = None, False
    for marker in _MARKER.finditer(text):
        letters, _ = _letters_at(text, marker.end())
        # A later "Answer:" withdraws an earlier one, but "this answer is plain to see" does not.
        if letters or marker["label"]:
            chosen, labelled = letters, True
    return chosen if labelled else _unmarked(text)


def _unmarked(text: str) -> str | None:
    """A letter alone on the last or first line, or one that opens a reply that lists no other."""
    lines = [line for line in text.splitlines() if line.strip()] or [""]
    for line in (lines[-1], lines[0]):
        letters, end = _letters_at(line, 0)
        if letters and _ONLY_PUNCTUATION.match(line, end):
            return letters
    opening = _label_of(lines[0])
    return opening if opening and all(_label_of(line) in (None, opening) for line in lines[1:]) else None


def _label_of(line: str) -> str | None:
    letters, end = _letters_at(line, 0)
    return letters if letters and (line[end - 1] in ")]）" or _LABEL_ENDS.match(line, end)) else None


def _letters_at(text: str, start: int) -> tuple[str | None, int]:
    letters: set[str] = set()
    end, either = start, False
    while (match := _LETTER.match(text, start)) and not _is_a_word(match):
        if either:
            return None, end
        if letters and _CLAUSE_FOLLOWS.match(text, match.end()):  # As in "B, and C is wrong".
            break
        letters.add(match["letter"].upper())
        end = match.end()
        if not (joiner := _JOINER.match(text, end)):
            break
        start, either = joiner.end(), bool(joiner["either"])
    return "".join(sorted(letters)) or None, end


def _is_a_word(match: re.Match[str]) -> bool:
    """Whether a matched letter is a word, as in "a dog" and "I cannot say"."""
    bare = match["letter"] in "aAiI" and not match["close"]
    return bare and _WORD_FOLLOWS.match(match.string, match.end()) is not None
