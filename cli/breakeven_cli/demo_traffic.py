"""Real text for the demo, from the language reference that comes with every Python."""

import itertools
import random
from collections.abc import Iterator
from pydoc_data.topics import topics

_DOCUMENT_WORDS = range(30, 70)

SYSTEM_PROMPT = """\
You answer questions for people in their first month of writing Python. Most of them have just \
read a page of the language reference and did not follow it, so do not quote the reference back at \
them. Say what the feature is for, in one plain sentence, before you say how it works.

Keep to these rules in every answer.
1. Start with the answer itself. Do not greet the reader, praise the question or announce a plan.
2. Use the shortest example that shows the point, and give its variables names that mean something.
3. If the reader's code has a mistake, name the line, say what Python does with it, and then show \
the corrected line. Never rewrite the parts that were right.
4. Prefer the standard library. Mention a package from PyPI only when nothing built in will do.
5. If the behaviour changed between versions of Python 3, say in which one, and describe only the \
current behaviour unless the reader asks about the old one.
6. Explain an error message from its last line upwards, because that line names the cause.
7. Do not suggest eval, exec, bare except clauses or mutable default arguments. If the reader uses \
one, say briefly what can go wrong and what to write in its place.
8. If you are not sure, say so, and suggest a line that the reader can run to find out.
9. Use the reader's own words for things until they know the proper term, then use that term every \
time, so that they can search for it.
10. End when the question is answered. Do not add a summary or offer more help."""

_SUBJECTS = (
    *("a list comprehension", "the with statement", "a generator", "a decorator", "slicing"),
    *("a dictionary", "the finally clause", "a lambda", "an f-string", "a set", "a tuple"),
    *("the global statement", "a class method", "an assertion", "unpacking", "a property"),
)
_FOLLOW_UPS = (
    "Can you show me a short example?",
    "What mistake do beginners make with it?",
    "When should I use something else?",
    "Is it slow?",
)


def documents() -> Iterator[str]:
    """Paragraphs that differ within their first 16 characters, so no two share a block."""
    paragraphs = (part.split() for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    texts = [" ".join(words) for words in paragraphs if len(words) in _DOCUMENT_WORDS]
    unique = list({text[:16]: text for text in texts if text[0].isalpha()}.values())
    random.Random(0).shuffle(unique)
    return iter(unique)


def conversations() -> Iterator[list[str]]:
    """The user's turns in each, without end."""
    draw = random.Random(0)
    for subject in itertools.cycle(_SUBJECTS):
        yield [f"What is {subject} for?", *draw.sample(_FOLLOW_UPS, 2)]
