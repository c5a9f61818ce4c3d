"""How far each number format moves a model's logprobs from float32's.

python -m benchmarks.precision

The text is the Python manual's topic pages, in prompts of 1,024 tokens.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np
import uvloop

from benchmarks.servers import ENGINE, serve
from breakeven_core.hub import model_folder
from breakeven_core.prompts import Prompter

FORMATS = {
    "float32": ["--dtype=float32"],
    "bfloat16": ["--dtype=bfloat16"],
    "bfloat16, fp8 KV": ["--dtype=bfloat16", "--kv-cache-dtype=fp8"],
}


async def score(model: str, flags: list[str], prompts: list[list[int]]) -> tuple[np.ndarray, ...]:
    """Each token's logprob, and the likeliest token in its place."""
    logprobs, likeliest = [], []
    with tempfile.NamedTemporaryFile() as log:
        command = [*ENGINE, f"--model={model}", *flags]
        async with serve(command, "/readyz", Path(log.name)) as server, httpx.AsyncClient() as http:
            await server.ready
            for prompt in prompts:
                body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
                reply = await http.post(f"{server.url}/v1/completions", json=body, timeout=600)
                scores = reply.raise_for_status().json()["choices"][0]["logprobs"]
                logprobs += scores["token_logprobs"][1:]
                likeliest += [max(top, key=top.get) for top in scores["top_logprobs"][1:]]
    return np.array(logprobs), np.array(likeliest)


async def main(model: str) -> None:
    prompter = Prompter(model_folder(model))
    pages = [prompter.completion({"prompt": text}).tokens for text in topics.values()]
    prompts = [list(page[:1024]) for page in pages if len(page) >= 1024][:6]
    results = {name: await score(model, flags, prompts) for name, flags in FORMATS.items()}
    exact, exact_likeliest = results["float32"]
    print("| Format | Perplexity | Mean logprob error | Same likeliest token |\n|---|---|---|---|")
    for name, (logprobs, likeliest) in results.items():
        error, same = np.abs(logprobs - exact).mean(), (likeliest == exact_likeliest).mean()
        print(f"| {name} | {np.exp(-logprobs.mean()):.2f} | {error:.3f} | {same:.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    uvloop.run(main(parser.parse_args().model))
