"""`pymlxc chat`: talk with a model that stays loaded."""

import argparse
import json
from typing import Any

from pymlxc.cli import flags
from pymlxc.cli.command import Report, note
from pymlxc.generation.generate_config import GenerateConfig

SUMMARY = "Talk with a model, and compare its adapter's answers with the base's"
EXAMPLE = 'pymlxc chat --model M --adapter adapter --system "Answer in SQL."'


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, generates=True)
    add = parser.add_argument_group("conversation").add_argument
    add("--system", metavar="TEXT", help="a system message to put before the conversation")
    add("--compare-base", action="store_true", help="show the base's answer before each answer")
    add(
        "--template-args",
        type=_json_object,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )
    add("--encoding", metavar="NAME", help="for piped input that is not Unicode")
    flags.add_settings(parser.add_argument_group("sampling"), GenerateConfig)
    parser.set_defaults(max_tokens=1024)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.as_trained import warn_if_plain
    from pymlxc.api.models import Conversation
    from pymlxc.cli.dialogue import Dialogue
    from pymlxc.cli.terminal import Entries

    if args.compare_base and not args.adapter:
        raise ValueError("--compare-base switches the adapter off, so it needs --adapter DIR")
    config = GenerateConfig(**flags.values(args, GenerateConfig))
    with flags.load_model_from(args) as model:
        chat = Conversation(model, config, system=args.system or "", template=args.template_args)
        if not model.tokenizer().has_chat_template:
            note(
                "pymlxc: warning: the model has no chat template, so it gets a plain one; "
                "`pymlxc generate` continues a text as it is"
            )
        warn_if_plain(args.adapter or args.model, "`pymlxc generate --raw` asks it in the same way")
        dialogue = Dialogue(model, chat, Entries(args.encoding), args.json, args.progress)
        dialogue.adapter = "both" if args.compare_base else "on"
        dialogue.run()
    return Report({"messages": chat.history(), "replies": dialogue.replies}, text="")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(**json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}") from None
