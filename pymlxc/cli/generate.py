"""``pymlxc generate``: answer one prompt."""

import argparse
import sys

from pymlxc.cli import flags
from pymlxc.cli.command import Report, note
from pymlxc.cli.terminal import inert
from pymlxc.generation.generate_config import GenerateConfig

SUMMARY = "Answer a prompt with a model, and its adapter if one is given"
EXAMPLE = 'pymlxc generate --model M --adapter adapter --prompt "Who are you?"'


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, generates=True)
    prompt = parser.add_argument_group("prompt")
    prompt.add_argument(
        "--prompt", required=True, metavar="TEXT", help="the user's message; - reads it from stdin"
    )
    form = prompt.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message to put before it")
    form.add_argument(
        "--raw",
        action="store_true",
        help="continue the text itself, as is done for a model without a chat template",
    )
    flags.add_settings(parser.add_argument_group("sampling"), GenerateConfig)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.as_trained import warn_if_plain

    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    settings = flags.values(args, GenerateConfig)
    with flags.load_model_from(args) as model:
        if args.raw or not (args.system or model.tokenizer().has_chat_template):
            stream = model.generate_stream(prompt, **settings)
        else:
            warn_if_plain(args.adapter or args.model, "pass --raw to ask it in the same way")
            turns = (("system", args.system), ("user", prompt))
            messages = [{"role": role, "content": text} for role, text in turns if text]
            stream = model.chat_stream(messages, **settings)
        tokens = []
        for token in stream:
            tokens.append(token)
            if not args.json:
                print(inert(token.text) if sys.stdout.isatty() else token.text, end="", flush=True)
        metrics = model.metrics()

    cut_short = len(tokens) == args.max_tokens
    if not args.json:
        print(flush=True)
        if args.progress:
            ending = "; stopped at --max-tokens" if cut_short else ""
            note(f"{len(tokens)} tokens, {metrics.decode_tokens_per_sec:.1f} a second{ending}")
    values = {
        "text": "".join(token.text for token in tokens),
        "token_ids": [token.id for token in tokens],
        "finish_reason": "length" if cut_short else "stop",
        "prompt_tokens": metrics.prompt_tokens,
        "generated_tokens": metrics.generated_tokens,
        "prompt_tokens_per_second": metrics.prefill_tokens_per_sec,
        "tokens_per_second": metrics.decode_tokens_per_sec,
        "peak_memory_bytes": metrics.peak_memory_bytes,
    }
    return Report(values, text="")


def _read_stdin() -> str:
    """The text without the byte order mark and line ends that editors and `echo` add."""
    text = sys.stdin.read().removeprefix("\ufeff")
    return text.replace("\r\n", "\n").removesuffix("\n")
