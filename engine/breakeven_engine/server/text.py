"""Tokens → text as they arrive, up to a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

# A character spans at most four byte tokens. Waiting far longer for one would make a run of
# invalid bytes quadratic.
_MOST_PENDING = 32


def whole_characters_at_end(decode: Decode, tokens: Sequence[int]) -> list[int]:
    """The last few tokens. Starting inside a character would garble the bytes that follow them."""
    endings = [list(tokens[-count:]) for count in range(4, 8)]
    return next((end for end in endings if not decode(end).startswith("\ufffd")), endings[0])


class Detokenizer:
    """A token's text can depend on its neighbours, so each is decoded behind the one before."""

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._tokens = list(context)
        self._emitted = len(self._tokens)

    def push(self, token: int, *, last: bool = False) -> str:
        self._tokens.append(token)
        return self.flush(patient=not last and len(self._tokens) - self._emitted < _MOST_PENDING)

    def flush(self, *, patient: bool = False) -> str:
        """The text not given yet. If `patient`, none while a character is incomplete."""
        tokens = self._tokens
        text = self._decode(tokens)
        if patient and text.endswith("\ufffd"):
            return ""
        new = text[len(self._decode(tokens[: self._emitted])) :]
        if new or not patient:
            del tokens[: self._emitted]
            self._emitted = len(tokens)
        return new


class StopStrings:
    """Holds back any text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        # How much of each the held text ends with. No earlier place is looked at again.
        self._begun = [0] * len(self._stops)
        self.found = False

    def push(self, text: str, *, last: bool = False) -> str:
        if not self._stops:
            return text
        searches = [
            (stop, len(self._held) - n) for stop, n in zip(self._stops, self._begun, strict=True)
        ]
        text, self._held = self._held + text, ""
        places = [place for stop, start in searches if (place := text.find(stop, start)) >= 0]
        if places:
            self.found = True
            return text[: min(places)]
        self._begun = [len(text) - open_from(text, stop, start) for stop, start in searches]
        safe = len(text) if last else len(text) - max(self._begun)
        self._held = text[safe:]
        return text[:safe]


def open_from(text: str, stop: str, start: int = 0) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    place = text.find(stop[0], max(len(text) - len(stop) + 1, start))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return place if place >= 0 else len(text)
