"""A marked and an unmarked reply through the unmodified OpenAI client, as lines for the detector:

python server/client.py http://127.0.0.1:8000/v1 > replies.jsonl
dipmark detect replies.jsonl
"""

import argparse
import json
import os

from openai import OpenAI

PROMPT = "Write a short story about a lighthouse keeper who finds something strange."

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("base_url", nargs="?", default="http://127.0.0.1:8000/v1")
parser.add_argument("--max-tokens", type=int, default=900, help="reasoning counts too")
parser.add_argument("--seed", type=int)
arguments = parser.parse_args()

client = OpenAI(base_url=arguments.base_url, api_key=os.environ.get("VLLM_API_KEY") or "none")
model = client.models.list().data[0].id

# Under the default policy every request is marked. vLLM's field `watermarking` turns the mark off.
for name, extra_body in [("marked", {}), ("unmarked", {"watermarking": False})]:
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": PROMPT}],
        temperature=1.0,  # greedy text cannot carry a mark
        top_p=0.95,
        max_tokens=arguments.max_tokens,
        seed=arguments.seed,
        extra_body=extra_body,
    )
    print(json.dumps({"id": name, "text": reply.choices[0].message.content or ""}))
