"""Records the attention of distilgpt2 as it reads a text and writes on. It needs the package transformers.

python examples/capture_model.py README.md calls
attnfuzz replay calls -k torch.flash --dtype f32,f16,bf16
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import attnfuzz

MODEL = "distilbert/distilgpt2"


def main(text_file: str, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa").eval()
    text = Path(text_file).read_text(encoding="utf-8")
    prompt = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=512)
    with attnfuzz.capture(folder) as captured:
        model.generate(**prompt, max_new_tokens=3, do_sample=False, pad_token_id=model.config.eos_token_id)
    print(f"{len(captured.files)} calls, {captured.bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
