"""Tiny models that embed or score, and what transformers computes for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.support.tiny import randomize, tiny_model, write_tokenizer

TEXTS = [
    "Hello there!",
    "a",
    "A bridge crosses the river in the north, where the weather answers every question.",
    "the user and the assistant talk",
    "Grüße <|pad|> aus Köln",
    "The system answers every question with one short sentence about the weather.",
    "the river",
]
QUERY = "where is the bridge"
INSTRUCTION = "Find the answer"
RERANKER_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}<|im_end|>Yes or no?"
)
YES, NO = "y", "n"


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *modules, transformer=None, settings=None):
    """Writes sentence-transformers' files. A module is its class's name and its config."""
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    for index, (kind, config) in enumerate(modules, 1):
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        path, kind = f"{index}_{kind}", f"sentence_transformers.{package}.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if config is not None:
            write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", listed)
    if transformer:
        write_json(folder / "sentence_bert_config.json", transformer)
    if settings:
        write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def pooling_by(mode, **more):
    switches = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    return "Pooling", {"word_embedding_dimension": 48, **switches, **more}


NORMALIZE = ("Normalize", None)


def frame_texts(folder, single, pair=None):
    """Has the tokenizer put special tokens around a text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = [(mark, tokenizer.token_to_id(mark)) for mark in ("<|im_start|>", "<|im_end|>")]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, special_tokens=marks)
    tokenizer.save(str(folder / "tokenizer.json"))


def tiny_encoder(folder, architecture="XLMRobertaModel"):
    kind = getattr(transformers, architecture)
    write_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    frame_texts(
        folder,
        "<|im_start|> $A <|im_end|>",
        "<|im_start|> $A <|im_end|> <|im_end|> $B <|im_end|>",
    )
    config = kind.config_class(
        vocab_size=320,
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=3,
        num_attention_heads=3,
        max_position_embeddings=130,
        type_vocab_size=1,
        pad_token_id=transformers.AutoTokenizer.from_pretrained(folder).pad_token_id,
        num_labels=1,
    )
    model = kind(config)
    randomize(model)
    model.save_pretrained(folder)
    return folder


def tiny_embedder(folder):
    """Laid out as Qwen3-Embedding is: a generator's config, and tensors with no prefix."""
    tiny_model("qwen3", folder, tie_word_embeddings=True, max_position_embeddings=256)
    config = (folder / "config.json").read_text()
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    frame_texts(folder, "$A <|im_end|>")
    return write_modules(folder, pooling_by("lasttoken"), NORMALIZE)


def tiny_generator(folder, *, tied=True):
    return tiny_model("qwen3", folder, tie_word_embeddings=tied, max_position_embeddings=256)


def tiny_reranker(folder, *, tied=True):
    """Laid out as Qwen3-Reranker is: a generator, with files that name two of its tokens."""
    tiny_generator(folder, tied=tied)
    (folder / "chat_template.jinja").write_text(RERANKER_TEMPLATE)
    yes, no = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids([YES, NO])
    forward = {"method": "forward", "method_output_name": "logits"}
    return write_modules(
        folder,
        ("LogitScore", {"true_token_id": yes, "false_token_id": no}),
        transformer={
            "transformer_task": "text-generation",
            "modality_config": {"text": forward, "message": {**forward, "format": "flat"}},
            "module_output_name": "causal_logits",
        },
        settings={
            "model_type": "CrossEncoder",
            "activation_fn": "torch.nn.modules.linear.Identity",
            "default_prompt_name": "query",
            "prompts": {"query": INSTRUCTION},
        },
    )


def tiny_converted_reranker(folder):
    config = transformers.AutoConfig.from_pretrained(tiny_generator(folder), num_labels=1)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    randomize(model)
    model.save_pretrained(folder)
    return folder


def in_template(document, instruction=INSTRUCTION):
    turns = {"system": instruction, "query": QUERY, "document": document}
    written = "".join(f"<|im_start|>{role}: {text}\n" for role, text in turns.items() if text)
    return f"{written}<|im_end|>Yes or no?"


@torch.no_grad()
def _results(kind, folder, inputs):
    model = kind.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [model(tokenizer(*texts, return_tensors="pt")["input_ids"])[0][0] for texts in inputs]


def embeddings(folder, pool):
    states = _results(transformers.AutoModel, folder, [(text,) for text in TEXTS])
    return torch.nn.functional.normalize(torch.stack([pool(each) for each in states])).numpy()


def classifier_scores(folder):
    pairs = [(QUERY, text) for text in TEXTS]
    logits = _results(transformers.AutoModelForSequenceClassification, folder, pairs)
    return torch.cat(logits).sigmoid().numpy()


def token_margins(folder, prompts):
    yes, no = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids([YES, NO])
    logits = _results(transformers.AutoModelForCausalLM, folder, [(text,) for text in prompts])
    return torch.stack([each[-1, yes] - each[-1, no] for each in logits])
