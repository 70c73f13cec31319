"""``pymlxc gguf``: export a model, with or without an adapter, for llama.cpp and Ollama."""

import argparse

from pymlxc.cli import export_check
from pymlxc.cli.command import Report, note
from pymlxc.cli.flags import add_source_model, path
from pymlxc.cli.pack_flags import add_output

SUMMARY = "Export a model, with any adapter in it, as a GGUF file for llama.cpp and Ollama"
EXAMPLE = "pymlxc gguf --adapter adapter --out tuned --check valid.jsonl"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_source_model(parser)
    parser.add_argument("--adapter", type=path, metavar="DIR", help="an adapter to fuse in")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=["f16", "q8_0", "q4_0", "q4_k_m"],
        default="q8_0",
        help="llama.cpp's name for the mix of tensor types",
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="the system prompt that Ollama uses if a chat has none"
    )
    add_output(parser)
    export_check.add_flags(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.api.as_trained import warn_if_plain
    from pymlxc.packs.gguf.export import quantize_model_pack_to_gguf

    checker = export_check.checker_from(args)
    if checker and (system := checker.shared_system_prompt()) and system != args.system:
        note(
            f"pymlxc: note: every row of --check has the system prompt {system!r:.200}; give "
            "it with --system, or Ollama will not send it"
        )
    result = quantize_model_pack_to_gguf(
        model_path=args.model,
        adapter_path=args.adapter or "",
        output_path=args.out,
        system=args.system or "",
        format=args.format,
        labels=dict(args.labels),
        progress=args.progress,
    )
    remedy = """send prompts to llama-server's /completion, or to Ollama with "raw": true"""
    warn_if_plain(args.adapter or args.model, remedy)
    for text in result.notes:
        note(f"pymlxc: note: {text}")
    values = {
        "output_path": result.output_path,
        "weight_path": result.weight_path,
        "modelfile_path": result.modelfile_path,
        "format": result.format.value,
        "tensor_types": result.tensor_types,
        "update_kept": result.update_kept,
    }
    shown = {} if result.update_kept is None else {"update_kept": f"{result.update_kept:.1%}"}
    report = Report(values, Report(values | shown).render(False))
    return export_check.with_check(report, checker, result.weight_path, args.progress)
