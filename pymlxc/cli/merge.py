"""``pymlxc merge``: merge models, or adapters."""

import argparse

from pymlxc.cli.command import Report
from pymlxc.cli.convert import adapter_report
from pymlxc.cli.flags import of_kind
from pymlxc.cli.pack_flags import ADAPTER_FORMATS, add_dtype, add_output
from pymlxc.common.checks import NUMBER
from pymlxc.common.merge_settings import MERGE_SETTINGS, WEIGHTED

_MISMATCHES = {
    "architecture": "merge models whose architectures have different names",
    "tokenizer": "merge models whose tokens differ, and keep the first one's",
    "tensor": "copy tensors that do not match from the first model",
}

SUMMARY = "Merge fine-tuned models, or LoRA adapters, into one"
EXAMPLE = "pymlxc merge --model sql --model chat --method ties --base base --out merged"


def add_flags(parser: argparse.ArgumentParser) -> None:
    sources = parser.add_mutually_exclusive_group(required=True)
    sources.add_argument(
        "--model", action="append", metavar="M", help="a folder or a Hugging Face name; repeat it"
    )
    sources.add_argument(
        "--adapter", action="append", metavar="DIR", help="an adapter to add exactly; repeat it"
    )
    parser.add_argument(
        "--weight",
        action="append",
        type=of_kind(NUMBER),
        metavar="W",
        help="one for each source, in order (default: equal shares)",
    )
    parser.add_argument(
        "--base", metavar="M", help="the model that the sources were tuned from, for ties and dare"
    )
    add_output(parser)
    parser.add_argument_group("adapters").add_argument(
        "--to", choices=ADAPTER_FORMATS, help="the format to write (default: the first one's)"
    )
    models = parser.add_argument_group("models")
    methods = ["linear", "slerp", "ties", "dare"]
    models.add_argument("--method", choices=methods, default="linear", help="how to merge")
    for name, (kind, default, readers, text) in MERGE_SETTINGS.items():
        models.add_argument(
            f"--{name}", type=of_kind(kind), default=default, help=f"{', '.join(readers)}: {text}"
        )
    for name, text in _MISMATCHES.items():
        models.add_argument(f"--allow-{name}-mismatch", action="store_true", help=text)
    add_dtype(parser)


def run(args: argparse.Namespace) -> Report:
    from pymlxc.packs.adapter_ops import merge_lora_adapters
    from pymlxc.packs.merge import merge_model_packs
    from pymlxc.packs.merge_types import ModelMergeSource

    paths = args.model or args.adapter
    _check_flags(args, len(paths))
    weights = args.weight or [0.0] * len(paths)
    sources = [ModelMergeSource(*pair) for pair in zip(paths, weights, strict=True)]
    if args.adapter:
        return adapter_report(merge_lora_adapters(sources, args.out, args.to, args.base))

    allowed = [f"allow_{name}_mismatch" for name in _MISMATCHES]
    as_given = ["method", "dtype", "progress", *allowed]
    as_given += [name for name, it in MERGE_SETTINGS.items() if args.method in it.readers]
    result = merge_model_packs(
        sources=sources,
        output_path=args.out,
        base_path=args.base or "",
        labels=dict(args.labels),
        **{name: getattr(args, name) for name in as_given},
    )
    return Report(
        {
            "output_path": result.output_path,
            "method": result.method.value,
            "merged_tensors": result.merged_tensors,
            "copied_tensors": result.copied_tensors,
        }
    )


def _check_flags(args: argparse.Namespace, count: int) -> None:
    """Refuse flags that would otherwise be ignored."""
    if args.weight and len(args.weight) != count:
        raise ValueError(f"give one --weight for each of the {count} sources, or none")
    if args.weight and not any(args.weight):
        raise ValueError("every --weight is zero; leave them out for equal shares")
    for name, (_, default, readers, _) in MERGE_SETTINGS.items():
        if getattr(args, name) != default and args.method not in readers:
            raise ValueError(f"--{name} is for merging models with --method {' or '.join(readers)}")
    if args.weight and args.method not in WEIGHTED:
        raise ValueError(f"{args.method} takes --t, not --weight")
    if args.adapter and (args.method != "linear" or args.dtype or args.labels):
        raise ValueError("--method, --dtype and --label are for models; fuse the adapters first")
    for name in _MISMATCHES:
        if args.adapter and getattr(args, f"allow_{name}_mismatch"):
            raise ValueError(f"--allow-{name}-mismatch is for models")
    if args.model and args.to:
        raise ValueError("--to is for adapters")
