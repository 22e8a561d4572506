#!/usr/bin/env python3
"""Turn a text into a model's token ids and back. Needs `pip install tokenizers numpy`, and for --chat `transformers`.

tokens.py encode book.txt book.npy
tokens.py encode question.txt prompt.npy --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --chat
tokens.py decode generated.npy --tokenizer FOLDER
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


def read_text(path: Path) -> str:
    """The text with its line ends as they are, and without a byte order mark."""
    data = path.read_bytes()
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    return Tokenizer.from_file(str(path)) if path.exists() else Tokenizer.from_pretrained(name)


def as_users_turn(text: str, name: str) -> str:
    """The text in the model's own template for a chat."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(Path(name).parent if Path(name).is_file() else name)
    turns = [{"role": "user", "content": text.strip()}]
    return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["encode", "decode"])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, nargs="?", help="decode prints the text if there is none")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a tokenizer.json, its folder, or a name")
    parser.add_argument("--chat", action="store_true", help="encode the text as a user's turn, for the model to answer")
    args = parser.parse_args()
    if args.action == "encode" and not args.target:
        parser.error("encode needs an npy file to write")

    try:
        source = read_text(args.source) if args.action == "encode" else np.load(args.source).ravel().tolist()
    except (OSError, ValueError) as error:
        sys.exit(f"{args.source}: {error}")
    try:
        tokenizer = load_tokenizer(args.tokenizer)
        if args.chat and args.action == "encode":
            source = as_users_turn(source, args.tokenizer)
    except Exception as error:  # which is all that the libraries raise
        sys.exit(f"{args.tokenizer}: {error}")
    if args.action == "encode":
        ids = tokenizer.encode(source, add_special_tokens=not args.chat).ids
        with args.target.open("wb") as file:
            np.save(file, np.array(ids, dtype=np.int32))
        print(f"{len(ids)} tokens")
    else:
        data = tokenizer.decode(source, skip_special_tokens=False).encode()
        (args.target.write_bytes if args.target else sys.stdout.buffer.write)(data)


if __name__ == "__main__":
    main()
