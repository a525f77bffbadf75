"""Finding the final answer that a reply states, for `number` and `choice`. Takes linear time."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal, NamedTuple, TypeVar

from evalmill.records import Task, text_of

T = TypeVar("T")
Kind = Literal["box", "label", "phrase", "guess", "pick"]

_MAX_STATEMENTS = 100
_MAX_BOX = 2000

# The patterns for markers are matched against lower-case text, which is far quicker than ignoring case.
_ANSWER = (
    "answers?|antwort|antwoord|respuesta|resposta|réponse|risposta|odpowiedź|odpověď|svar|cevap|jawaban(?:nya)?"
    "|jibu|đáp án|ответ|відповідь|απάντηση|תשובה|إجابة|جواب|उत्तर|উত্তর|คำตอบ|答案|答え|正解|答|정답|답"
)
_OPTION = "options?|choices?|opción|opção|opzione|alternativa|вариант|选项|選項"
_MARKER = re.compile(
    rf"{_ANSWER}|{_OPTION}|result|\\boxed|\\fbox|<\|begin_of_box\|>|####|choose|pick|select|go with|closest|选|選|\na:"
)
_IS = r"is|are|ist|lautet|es|est|é|è|är|er|to|je|adalah|ni|là|είναι|это|היא|هي|هو|है|হল"
_LINK = re.compile(
    rf"""
    (?:\ (?:(?:to|for)\ (?:th[a-z]+|your)\ [a-z]+|choice|option|letter|here|final[e]?|corr?e[ct]+[aeo]|đúng))?
    [*_"'\}}]{{0,3}}\ ?
    (?:(?P<phrase>(?:(?:{_IS})(?!\w)|(?:must|should|will)\ be|[应應]?[该該]?[是为為]|[は은는]|คือ)
            (?:,?\ (?:therefore|thus|then|indeed|clearly|also|still),?)?)[*_]{{0,3}}\ ?[:：]?
      | (?P<guess>(?:would|could|might)\ be|(?:seems|appears)\ to\ be):?
      | (?P<label>[:：=]|[-–—]\ )
      | (?P<heading>(?=\r?\n)))
    """,
    re.VERBOSE,
)
_NOT_ITS_OWN = re.compile(
    r"(?:\b(?:incorrect|wrong|other|possible|previous|initial|falsche|if|whether|suppose|check(?:ing)?|verify(?:ing)?"
    r"|why|of)(?: (?:the|our|my|this))?(?: (?:final|correct))? |(?:错误|錯誤|其他|不)的?|오)\Z"
)
_CHOSEN = re.compile(
    r"(?:\b(?:correct|best|right|closest|final|my|appropriate|likely|accurate) |正[确確]的?)\Z"
)
_IS_RIGHT = re.compile(r" \(?\w\)?\**(?: is| es| ist) (?:the |la )?(?:correct|right|best|answer|richtig)")
_WITHDRAWN = re.compile(
    r"(?i)[\s*(]*+(?:none|neither|unknown|undefined|n/a|no (?:solution|answer|idea)|can(?:no|['’])t|do(?:n['’]| no)t"
    r"|not (?:listed|among|in|one|available|given|present|provided|sure|known|possible|enough)"
    r"|I(?:['’]m| am) (?:not |un)\w+|I (?:can(?:no|['’])t|do(?:n['’]| no)t))\b[^.\n]*"
)
_RETRACTED = re.compile(
    r"wait[,.!] no\b|no[,.!] wait\b|i made an? (?:mistake|error)|correction:|that(?:'s| is) (?:wrong|incorrect)"
    r"|actually, (?=no\b|it(?:'s| is)|option)"
)
_QUESTION = re.compile(
    r"(?:\n|[.。] )[ \t#*\[]{0,8}(?:(?:New |Next )?(?:Question|QUESTION|Problem|Exercise)|Q(?=.{0,400}\?|:\s)"
    r"|Human|User|USER|Frage|Pregunta|Pergunta|Domanda|Вопрос|Задача|问题|問題|题目|質問|질문|문제)"
    r"(?: ?\d{1,3}\.| ?\d{0,3}\*{0,2} ?[:：\]]| ?\d{0,3}\**(?=\r?\n))"
    r"|<\|(?:im_start|start_header_id)\|>user|<\|endoftext\|>|\nThe following are multiple.choice questions"
)
_NEXT_BOX = re.compile(r"(?:\\\)|[$ ,])*?(,|and|or)(?:\\\(|[$ ])*\\boxed")
_FOLLOWING = re.compile(r"(?s).{0,400}[\d.,]*")


class Statement(NamedTuple):
    """A place where a reply may give its answer."""

    kind: Kind
    """As in `\\boxed{`, "Answer:", "the answer is", "the answer would be" and "I choose"."""
    text: str
    """What a box holds, or else the start of what follows the marker."""
    start: int
    end: int


def question_of(task: Task) -> str:
    """The text that the reply answers."""
    if task.turns:
        return task.turns[-1].input
    return task.input if isinstance(task.input, str) else "".join(map(text_of, task.input[-1:]))


def final_answer(
    reply: str,
    question: str,
    stated: Callable[[Statement, str], T | None],
    unstated: Callable[[str], T | None],
) -> T | None:
    """The last answer that a reply states and does not take back, or else what `unstated` finds in it.

    `stated` gets each statement and the text that it is in, and returns None to pass it over.
    """
    text = _before_next_question(reply, question)
    lower = _lower(text)
    start, earlier = 0, None
    for statement in _best_first(text, lower):
        if statement.start < start:
            continue
        if (found := stated(statement, text)) is not None:
            if not (retracted := _RETRACTED.search(lower, statement.start)):
                return found
            start, earlier = retracted.end(), found
        elif statement.kind != "pick" and (withdrawn := _WITHDRAWN.match(statement.text)):
            start = statement.start + withdrawn.end()
    found = unstated(text[start:])
    return earlier if found is None else found


def _lower(text: str) -> str:
    return text.replace("İ", "i").lower()  # The one letter whose lower case is longer.


def _before_next_question(reply: str, question: str) -> str:
    """The reply up to a question that it makes up. One that it repeats before it answers is its own."""
    for mark in islice(_QUESTION.finditer(reply), 5):
        before = reply[: mark.start() + (mark[0][0] in ".。")]
        last_line = before.rstrip(" \r\n*").rpartition("\n")[2]
        if any(each.kind != "pick" and each.text.strip() for each in _statements(before, _lower(before))):
            return before
        if last_line and not (last_line.endswith((":", "：")) or last_line.startswith("#")):
            line = reply[mark.end() : mark.end() + 400].lstrip(" \r\n*").partition("\n")[0]
            words, asked = re.findall(r"\w+", line.lower()), set(re.findall(r"\w+", question.lower()))
            if 3 * sum(word in asked for word in words) <= 2 * len(words):
                return before
    return reply


def _best_first(text: str, lower: str) -> Iterator[Statement]:
    """The statements from last to first, but guesses and picks after the others."""
    # Most replies end with their answer, which saves a search of all the rest.
    if len(text) > 200:
        yield from (
            each for each in [*_statements(text, lower, len(text) - 60)][-1:] if each.kind == "phrase"
        )
    yield from sorted(
        _statements(text, lower), key=lambda each: (each.kind in ("guess", "pick"), -each.start)
    )


def _statements(text: str, lower: str, position: int = 0) -> Iterator[Statement]:
    """The last statements of a text, in order."""
    marked = (found for marker in _MARKER.finditer(lower, position) if (found := _kind(marker, lower))[0])
    held, end = "", 0
    for kind, start in deque(marked, _MAX_STATEMENTS):
        if kind == "box":
            # Boxes side by side are one answer.
            beside = held and _NEXT_BOX.fullmatch(text, end, start)
            content, length = _boxed(text[start : start + _MAX_BOX])
            held, end = f"{held} {beside[1]} {content}" if beside else content, start + length
            yield Statement("box", held, start, end)
        elif kind and (following := _FOLLOWING.match(text, start)):
            yield Statement(kind, following[0], start, following.end())


def _kind(marker: re.Match[str], lower: str) -> tuple[Kind | None, int]:
    """What kind of statement a marker begins, if any, and where its answer starts."""
    word, (start, end) = marker[0], marker.span()
    if word[0] in "\\<":
        return "box", end
    if word == "####":  # Also a Markdown heading, which has words.
        return (None if re.match(r"#| ?(?:\d+[.)] )?\**[^\W\d]{2}", lower[end : end + 12]) else "label"), end
    if word == "\na:":  # Also an option's label, unless it is on the last line.
        return (None if "\n" in lower[end : end + _MAX_BOX].rstrip() else "guess"), end
    before = lower[max(start - 32, 0) : start]
    if "a" <= before[-1:] <= "z" and word.isascii():
        return None, end
    if word in ("choose", "pick", "select", "go with"):
        return ("pick" if re.search(r"\b(?:i|we)(?:'d|'ll| would| will)? \Z", before) else None), end
    if _NOT_ITS_OWN.search(before):
        return None, end
    if word in "选選" or _IS_RIGHT.match(lower, end):
        return "pick", end + lower.startswith(("择", "擇"), end)
    if word == "answer" and before.endswith(("<", "<final_")) and lower.startswith(">", end):
        return "label", end + 1
    return _linked(before, word, lower, end)


def _linked(before: str, noun: str, lower: str, end: int) -> tuple[Kind | None, int]:
    """The same for a noun such as "answer", which what is before and after it decides."""
    link, is_final = _LINK.match(lower, end), before.endswith(("final ", "final_"))
    if noun == "result" and not is_final:
        return None, end
    if re.fullmatch(_OPTION, noun) and not (_CHOSEN.search(before) or lower.startswith(" corre", end)):
        return None, end
    if not link:
        return ("label" if is_final or noun in ("答案", "정답") else None), end
    if noun == "closest":
        return "pick", link.end()
    if link["heading"] is not None and not (is_final or re.search(r"(?:^|\n)[ #*]*\Z", before)):
        return None, end
    if link["guess"] or before.endswith(("this ", "that ", "your ")):
        return "guess", link.end()
    return ("phrase" if link["phrase"] else "label"), link.end()


def _boxed(text: str) -> tuple[str, int]:
    """What a box holds and where it ends, given the text after its marker."""
    if not text.lstrip().startswith("{"):
        content = text.partition("<|end_of_box")[0].partition("$")[0].partition("\n")[0]
        return content, len(content)
    depth, start = 0, text.index("{") + 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()], brace.end()
    return text[start:], len(text)
