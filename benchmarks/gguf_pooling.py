"""Compares a GGUF embedder's or reranker's answers with llama.cpp's, and with its original's."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn import functional

from llama_server import LlamaServer
from server import Server, serve

TEXT = Path(__file__).parents[1] / "tests/support/held_out.txt"


def embeddings(server: Server, texts: list[str]) -> torch.Tensor:
    answer = server.post("/v1/embeddings", input=texts)
    return torch.tensor([each["embedding"] for each in answer["data"]])


def logits(server: Server, texts: list[str]) -> torch.Tensor:
    """Each text's first words are a query, for which all the texts are scored."""
    rows = []
    for text in texts:
        request = {"query": text[:30], "documents": texts, "use_activation": False}
        results = sorted(server.post("/rerank", **request)["results"], key=lambda x: x["index"])
        rows += [each["relevance_score"] for each in results]
    return torch.tensor(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("original")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--rerank", action="store_true")
    options = parser.parse_args()
    texts = [line[:300] for line in TEXT.read_text().splitlines() if line.strip()]
    ask, flag = (logits, "--reranking") if options.rerank else (embeddings, "--embeddings")
    with TemporaryDirectory() as logs, serve([str(options.file)], Path(logs, "log")) as server:
        ours = ask(server, texts)
    with LlamaServer(options.llama_server, options.file, [flag], 1, 256).serve(1) as server:
        theirs = ask(server, texts)
    if options.rerank:
        pairs = [(query[:30], text) for query in texts for text in texts]
        model = CrossEncoder(options.original, activation_fn=torch.nn.Identity())
        original = model.predict(pairs, convert_to_tensor=True)
    else:
        original = SentenceTransformer(options.original).encode(texts, convert_to_tensor=True)
    for name, first, second in (
        ("plugin and original", ours, original),
        ("llama.cpp and original", theirs, original),
        ("plugin and llama.cpp", ours, theirs),
    ):
        if options.rerank:
            change, correlation = (
                (first - second).abs().max(),
                torch.stack([first, second]).corrcoef(),
            )
            print(f"{name}: largest change {change:.4f}, correlation {correlation[0, 1]:.4f}")
        else:
            print(f"{name}: least cosine {functional.cosine_similarity(first, second).min():.5f}")


if __name__ == "__main__":
    main()
