"""transformers' tokenizer, safe to share between threads, with the bytes of each token."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

from northbridge.errors import ContextOverflow, RequestError

FOR_IMAGES = "images"
"""The name of the chat template for conversations that have images, if there is one."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}

_CHUNK = 2**15
_SEAM_TOKENS = 128
"""More than cutting a text in two can add to its tokens."""


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text, or around a pair."""

    marks: list[list[int]]
    """Those before each text, and then those after the last."""
    mark_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.marks))

    def ids(self, texts: Sequence[list[int]]) -> list[int]:
        ids = list(self.marks[0])
        for text, after in zip(texts, self.marks[1:], strict=True):
            ids += text + after
        return ids

    def token_types(self, texts: Sequence[list[int]]) -> list[int] | None:
        """None if all are zero."""
        if not any(self.text_types):
            return None
        types = list(self.mark_types[0])
        for text, kind, after in zip(texts, self.text_types, self.mark_types[1:], strict=True):
            types += [kind] * len(text) + after
        return types


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        ids = set(hf.get_vocab().values())
        self.size = max(ids, default=-1) + 1
        self._gaps = frozenset(range(self.size)).difference(ids)
        self.special_tokens: dict[int, str] = {}
        for token_id, token in hf.added_tokens_decoder.items():
            if token.special:
                self.special_tokens[token_id] = token.content
        self.special_tokens.update(zip(hf.all_special_ids, hf.all_special_tokens, strict=False))
        self._backend = getattr(hf, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._bytes: dict[int, bytes] = {}
        self.plain_texts: dict[int, str] = {}
        """Of the tokens met so far, those that are whole characters and not special."""
        # Decoders drop the leading space of a text's first token, so each is decoded after this.
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_each([text], add_special_tokens)[0]

    def encode_each(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "The text has a lone surrogate, so is not Unicode.", "prompt"
            ) from None
        if self._backend is None:
            return [self.hf.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        # Only the batch calls release the interpreter.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    @functools.cached_property
    def text_frame(self) -> Frame:
        return self._find_frame(1)

    @functools.cached_property
    def pair_frame(self) -> Frame:
        return self._find_frame(2)

    def encode_mark(self, text: str) -> list[int]:
        """For the middle of a text, so without the space that SentencePiece starts one with."""
        ids = self.encode(text, add_special_tokens=False)
        if len(ids) > 1 and not text.startswith(" ") and self.token_bytes(ids[0]) == b" ":
            return ids[1:]
        return ids

    @functools.cached_property
    def adds_leading_space(self) -> bool:
        """A text's first token has a space that is not in the text, as with SentencePiece."""
        return self.token_bytes(self._anchor[0]).startswith(b" ")

    def lacking(self, vocab_size: int, end_tokens: Set[int]) -> tuple[tuple[int, int], ...]:
        """The ranges of a model's ids that have no token and do not end a text."""
        ids = sorted(self._gaps.union(range(self.size, vocab_size)).difference(end_tokens))
        ranges = []
        for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
            tokens = [token for _, token in run]
            ranges.append((tokens[0], tokens[-1] + 1))
        return tuple(ranges)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Ids that the model has but the tokenizer lacks have no text."""
        if self._backend is not None:
            return self._backend.decode_batch([list(ids)], skip_special_tokens)[0]
        known = [token for token in ids if token < self.size]
        return self.hf.decode(known, skip_special_tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._find_bytes(token)
            if token not in self.special_tokens:
                with contextlib.suppress(UnicodeDecodeError):
                    self.plain_texts[token] = data.decode()
        return data

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def to_json(self) -> str | None:
        """None for a tokenizer that is Python code."""
        return None if self._backend is None else self._backend.to_str()

    def _find_frame(self, count: int) -> Frame:
        """By trying it. Texts can then be cut with no change to settings that threads share."""
        probe = self.hf(*["a"] * count, return_special_tokens_mask=True)
        ids, is_mark = probe["input_ids"], probe["special_tokens_mask"]
        types = probe.get("token_type_ids") or [0] * len(ids)
        frame, start = Frame([], [], []), 0
        for _ in range(count):
            end = is_mark.index(0, start)
            frame.marks.append(ids[start:end])
            frame.mark_types.append(types[start:end])
            frame.text_types.append(types[end])
            start = end + len(self._anchor)
        frame.marks.append(ids[start:])
        frame.mark_types.append(types[start:])
        return frame

    def _find_bytes(self, token: int) -> bytes:
        ids = [*self._anchor, token]
        # The single call keeps the interpreter, which the engine's thread would wait to get back.
        text = self._backend.decode(ids, False) if self._backend is not None else self.decode(ids)
        text = text[self._anchor_length :]
        if "\ufffd" in text:
            piece = self.hf.convert_ids_to_tokens(token)
            if isinstance(piece, bytes):
                return piece
            match = _BYTE_TOKEN.fullmatch(piece)
            if match:
                return bytes.fromhex(match[1])
            if all(character in BYTE_OF for character in piece):
                return bytes(BYTE_OF[character] for character in piece)
        return text.encode()


def encode_within(
    tokenizer: Tokenizer,
    text: str,
    limit: int,
    field: str,
    *,
    add_special_tokens: bool,
    cut: str | None = None,
) -> list[int]:
    """A long text is counted in chunks first, so that no more than about `limit` tokens are made.

    What is surely over the limit is refused, unless `cut` names a side that may be dropped.
    """

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except RequestError as error:
            raise RequestError(error.cause, field) from None

    if len(text) > max(limit, _CHUNK):
        least_tokens = 0
        for seen in range(_CHUNK, len(text) + _CHUNK, _CHUNK):
            start = len(text) - seen if cut == "left" else seen - _CHUNK
            chunk = text[max(start, 0) : start + _CHUNK]
            least_tokens += len(encode(chunk, add_special_tokens=False)) - _SEAM_TOKENS
            if least_tokens > limit:
                if cut is None:
                    raise ContextOverflow(limit, least_tokens, field=field, at_least=True)
                text = text[-seen:] if cut == "left" else text[:seen]
                break
    return encode(text, add_special_tokens)
