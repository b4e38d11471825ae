"""Turns a prompt's text and its images into token ids and the pictures that fill some of them."""

import hashlib
import logging
from collections.abc import Iterable

import numpy as np
from PIL import Image

from northbridge import registry
from northbridge.engine.prompt import PlacedPicture, Prompt
from northbridge.engine.text.tokenizer import Tokenizer
from northbridge.errors import ContextOverflow, NorthbridgeError, RequestError
from northbridge.modeling import ImageReader, Picture
from northbridge.modeling.fields import find_family, make_family
from northbridge.planning.plan import Plan

logger = logging.getLogger(__name__)

_TRIAL_SIZE = (448, 224)


def make_reader(plan: Plan, tokenizer: Tokenizer | None) -> ImageReader | None:
    if plan.images is None or tokenizer is None:
        return None
    kind = find_family(plan.model_config, registry.installed().families)
    tower = make_family(kind, plan.model_config, None, plan.images.processor).tower
    assert tower is not None
    try:
        reader = tower.reader(tokenizer.hf)
        _try_an_image(reader)
    except NorthbridgeError as error:
        logger.warning(
            "Only text is served. %s --language-model-only would free the vision tower's memory.",
            error,
        )
        return None
    return reader


def _try_an_image(reader: ImageReader) -> None:
    """An image processor looks at most of its settings only once it has an image."""
    try:
        reader.read(Image.new("RGB", _TRIAL_SIZE))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise NorthbridgeError(
            f"The image processor fails on a plain image ({error}). "
            "Check preprocessor_config.json and --mm-processor-kwargs."
        ) from None


class Images:
    """Any thread may use it."""

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer | None, reader: ImageReader | None = None
    ) -> None:
        self._plan, self._tokenizer, self._reader = plan, tokenizer, reader
        self.limit = plan.config.image_limit if reader else 0
        """The most that a prompt may have."""

    @property
    def mark(self) -> str | None:
        """What stands for an image in a prompt's text, if the model takes images."""
        return self._reader.mark if self._reader else None

    def check_count(self, count: int, field: str = "messages") -> None:
        """Is quick, so it can go before any image is fetched or decoded."""
        if count <= self.limit:
            return
        if self.limit:
            cause = f"A prompt may have at most {self.limit} images, and this has {count}."
            raise RequestError(f"{cause} Send fewer, or raise --limit-mm-per-prompt.", field)
        raise RequestError(f"This model takes no images. {self._why_none()}", field)

    def prompt(
        self,
        text: str,
        images: Iterable[Image.Image],
        count: int,
        *,
        add_special_tokens: bool = False,
        field: str = "messages",
    ) -> Prompt:
        """`text` has a mark for each of `count` upright RGB images. It is slow.

        The images are taken one at a time, and no more once the context is full.
        """
        self.check_count(count, field)
        reader, tokenizer, context = self._reader, self._tokenizer, self._plan.max_model_len
        assert reader and tokenizer and self._plan.images, "there must be at least one image"
        expanded, *texts_after = text.split(reader.mark)
        if len(texts_after) != count:
            raise RequestError(
                f"The prompt has {count} images, but {reader.mark} is in its text "
                f"{len(texts_after)} times. It must be there once for each image.",
                field,
            )
        pictures: list[Picture] = []
        for image, text_after in zip(images, texts_after, strict=True):
            read = reader.read(image)
            expanded += read.text + text_after
            pictures += read.pictures
            image_tokens = sum(picture.tokens for picture in pictures)
            if image_tokens >= context:
                raise ContextOverflow(context, image_tokens, field=field, at_least=True)
        largest, most = max(picture.tokens for picture in pictures), self._plan.images.most_tokens
        if largest > most:
            cause = f"An image comes to {largest} tokens, and the plan has room for {most}."
            raise RequestError(f"{cause} Send a smaller or squarer one.", field)

        ids = tokenizer.encode(expanded, add_special_tokens)
        positions = np.flatnonzero(np.array(ids) == reader.token_id)
        if len(positions) != image_tokens:
            token = tokenizer.token_text(reader.token_id)
            raise RequestError(f"A prompt with images cannot have {token} in its text.", field)
        placed, start = [], 0
        for picture in pictures:
            own = positions[start : start + picture.tokens]
            placed.append(PlacedPicture(picture, _digest(picture), own))
            start += picture.tokens
        return Prompt(ids, placed)

    def _why_none(self) -> str:
        plan = self._plan
        if plan.why_no_images:
            return plan.why_no_images
        if "vision_config" not in plan.model_config or plan.pooling:
            return "Send text, or serve a model that has a vision tower."
        if plan.images and self._tokenizer:
            return "Its tokenizer or its image processor cannot read them, as the log says."
        if plan.images:
            return "They need a tokenizer: pass --tokenizer."
        return "Start it without --language-model-only, and with a --limit-mm-per-prompt above 0."


def _digest(picture: Picture) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(picture.arrays.items()):
        digest.update(ascii((name, array.shape, array.dtype.str)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
