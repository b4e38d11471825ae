"""Two real models against sentence-transformers, through clients and through `LLM`."""

import base64
import re
from pathlib import Path

import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from northbridge import PoolingParams
from northbridge.errors import RequestError

ROOT = Path(__file__).parents[2]
STORY = (ROOT / "benchmarks/tom-sawyer.txt").read_text()
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "",
    "  Ünïcödé, 東京 and 🙂 [SEP] too\n",
    "The museums of Berlin are well known.",
    STORY[:600],
]


@pytest.fixture(scope="module")
def their_embedder(embedder):
    return SentenceTransformer(embedder.model)


@pytest.fixture(scope="module")
def their_reranker(reranker):
    return CrossEncoder(reranker.model)


def embed(server, inputs, **options):
    reply = server.openai.embeddings.create(model=server.model, input=inputs, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def score(server, **body):
    return [item["score"] for item in server.post("/score", **body)["data"]]


def assert_same_vectors(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours * theirs).sum(1).min() > 0.9999
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)


def test_embeddings_agree(embedder, their_embedder):
    expected = their_embedder.encode(TEXTS)
    assert_same_vectors(embed(embedder, TEXTS, encoding_format="float"), expected)
    results = embedder.llm.embed(TEXTS, use_tqdm=False)
    assert_same_vectors(np.array([result.outputs.embedding for result in results]), expected)
    ids = [result.prompt_token_ids for result in results]
    assert ids == their_embedder.tokenizer(TEXTS)["input_ids"]
    assert_same_vectors(embed(embedder, ids, encoding_format="float"), expected)
    assert_same_vectors(embed(embedder, ids[0], encoding_format="float"), expected[:1])
    usage = embedder.post("/v1/embeddings", input=TEXTS)["usage"]
    assert usage["prompt_tokens"] == usage["total_tokens"] == sum(map(len, ids))


def test_base64_and_dimensions(embedder, their_embedder):
    expected = their_embedder.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    # With no format named, the client asks for base64 and decodes it.
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model=embedder.model, input=TEXTS, dimensions=64)
    assert_same_vectors(np.array([item.embedding for item in reply.data]), expected)
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [item] = embedder.post("/v1/embeddings", input=TEXTS[0], dimensions=64, **packing)["data"]
    halves = np.frombuffer(base64.b64decode(item["embedding"]), ">f2")
    np.testing.assert_allclose(halves, expected[0], atol=1e-3)


def test_long_texts_are_truncated_alike(embedder, their_embedder):
    texts = [STORY[:3000], STORY * 30, "short"]
    options = {"encoding_format": "float", "extra_body": {"truncate_prompt_tokens": -1}}
    expected = their_embedder.encode([text[:9000] for text in texts])
    assert_same_vectors(embed(embedder, texts, **options), expected)

    whole = their_embedder.tokenizer(TEXTS[0])["input_ids"]
    kept = {"right": [*whole[:4], whole[-1]], "left": [whole[0], *whole[-4:]]}
    for side, ids in kept.items():
        cut = {"truncate_prompt_tokens": 5, "truncation_side": side}
        results = embedder.llm.embed([TEXTS[0], whole], use_tqdm=False, tokenization_kwargs=cut)
        assert [result.prompt_token_ids for result in results] == [ids, ids]


def test_scores_agree(reranker, their_reranker):
    expected = their_reranker.predict([(QUERY, text) for text in TEXTS])
    assert score(reranker, text_1=QUERY, text_2=TEXTS) == pytest.approx(expected, abs=1e-3)
    results = reranker.llm.score([QUERY] * len(TEXTS), TEXTS, use_tqdm=False)
    assert [result.outputs.score for result in results] == pytest.approx(expected, abs=1e-3)

    best = np.argsort(-expected)[:3].tolist()
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = reranker.post(path, query=QUERY, documents=TEXTS, top_n=3)["results"]
        assert [result["index"] for result in results] == best
        assert [result["document"]["text"] for result in results] == [TEXTS[i] for i in best]
        found = [result["relevance_score"] for result in results]
        assert found == pytest.approx(expected[best], abs=1e-3)


@pytest.mark.parametrize("limit", [16, 17])
def test_long_pairs_are_truncated_alike(reranker, their_reranker, limit):
    sizes = (2, 6, 7, 8, 12)
    pairs = [("north " * first, "river " * second) for first in sizes for second in sizes]
    queries, documents = map(list, zip(*pairs, strict=True))
    cut = {"truncation": True, "max_length": limit}
    results = reranker.llm.score(queries, documents, use_tqdm=False, tokenization_kwargs=cut)
    expected = their_reranker.tokenizer(queries, documents, **cut)["input_ids"]
    assert [result.prompt_token_ids for result in results] == expected


def test_an_embedding_model_scores_by_the_cosine(embedder, their_embedder):
    vectors = their_embedder.encode([QUERY, *TEXTS])
    expected = vectors[1:] @ vectors[0]
    assert score(embedder, queries=QUERY, documents=TEXTS) == pytest.approx(expected, abs=1e-4)
    each = score(embedder, data_1=TEXTS, data_2=[QUERY] * len(TEXTS))
    assert each == pytest.approx(expected, abs=1e-4)


def test_each_prompt_may_have_its_own_params(embedder):
    params = [PoolingParams(dimensions=8), PoolingParams(normalize=False), PoolingParams()]
    results = embedder.llm.embed([QUERY] * 3, use_tqdm=False, pooling_params=params)
    short, raw, plain = (np.array(result.outputs.embedding) for result in results)
    assert np.linalg.norm(raw) > 2
    assert plain == pytest.approx(raw / np.linalg.norm(raw), abs=1e-5)
    assert short == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]), abs=1e-5)
    assert embedder.llm.embed([]) == []
    with pytest.raises(RequestError, match="one for each of the 2"):
        embedder.llm.embed(["a", "b"], pooling_params=params)
    with pytest.raises(RequestError, match="not padding"):
        embedder.llm.embed("a", tokenization_kwargs={"padding": True})
    with pytest.raises(RequestError, match="generates no text"):
        embedder.llm.generate("a")


def test_the_langchain_example_of_the_docs(embedder, capsys):
    page = (ROOT / "docs/embeddings.md").read_text()
    [code] = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "langchain" in c]
    exec(code.replace("http://localhost:8000", embedder.url), {})
    assert capsys.readouterr().out.strip() == code.rpartition("# ")[2].strip()


@pytest.mark.parametrize("ids", [[9906, 1917], [9906, 99000]])
def test_langchains_default_of_tiktokens_ids_is_refused(embedder, monkeypatch, ids):
    class Tiktoken:
        """Its vocabulary would have to be downloaded."""

        def encode_ordinary(self, text):
            return ids

    monkeypatch.setattr("tiktoken.get_encoding", lambda name: Tiktoken())
    client = OpenAIEmbeddings(model=embedder.model, base_url=f"{embedder.url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embed_query("Hello world")
