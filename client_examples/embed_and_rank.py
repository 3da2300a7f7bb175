"""Orders texts by a query, from `triton-npu serve EMBEDDER --openai-port 9000`, or with a reranker."""

import argparse

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query")
    parser.add_argument("documents", nargs="+", metavar="document")
    parser.add_argument("--url", default="127.0.0.1:9000")
    parser.add_argument("--model", default="llm")
    parser.add_argument("--rerank", action="store_true", help="ask /v1/rerank, which a reranker needs")
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused")
    if arguments.rerank:
        # OpenAI has no such route, so its client has no method for it.
        body = {"model": arguments.model, "query": arguments.query, "documents": arguments.documents}
        results = client.post("/rerank", body=body, cast_to=dict[str, object])["results"]
        assert isinstance(results, list)
        ranked = [(result["relevance_score"], result["document"]["text"]) for result in results]
    else:
        answer = client.embeddings.create(
            model=arguments.model, input=[arguments.query, *arguments.documents]
        )
        query, *vectors = (each.embedding for each in answer.data)
        # For vectors of length 1, this is their cosine.
        products = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
        ranked = sorted(zip(products, arguments.documents, strict=True), reverse=True)
    for score, document in ranked:
        print(f"{score:7.3f}  {document}")


if __name__ == "__main__":
    main()
