"""The settings of mlx-lm's `lora` command, as ours with the same effect."""

from collections.abc import Mapping
from typing import Any

from pymlxc.api.recipes.keys import TEXT, Values, as_kind, normal, spellings, unknown_key
from pymlxc.api.recipes.mlx_lm_optimizer import Table, optimizer_values, schedule_values
from pymlxc.common.checks import (
    BELOW_ONE,
    COUNT,
    POSITIVE_AMOUNT,
    POSITIVE_COUNT,
    SWITCH,
    Kind,
    one_of,
)
from pymlxc.common.settings import Setting
from pymlxc.packs.config import load_config
from pymlxc.packs.hub import resolve_model
from pymlxc.train.data.hub import is_hub_name
from pymlxc.train.data.sources import validation_source
from pymlxc.train.loop.trackers.names import tracker_names
from pymlxc.train.methods.mlx_lm_names import WITHOUT_EFFECT
from pymlxc.tuning.settings import ALL_LINEAR, NAMES

_ANY = Kind("anything", object)
_ALL_OR_COUNT = COUNT._replace(
    expected="a whole number, or -1 for all", bound="at least -1", accepts=lambda n: n >= -1
)
_LENGTH = COUNT._replace(bound="at least 2", accepts=lambda n: n >= 2)
# Each feature's default, which is also our name for the column.
_FEATURES = {
    "prompt_feature": "prompt",
    "completion_feature": "completion",
    "chat_feature": "messages",
    "text_feature": "text",
}
#: Those of mlx-lm 0.32, with its defaults.
KEYS: dict[str, tuple[Any, Kind]] = {
    "model": ("Qwen/Qwen3-0.6b", TEXT),
    "data": ("mlx-community/WikiSQL", TEXT),
    "train": (True, SWITCH),
    "seed": (0, COUNT),
    "fine_tune_type": ("lora", one_of("lora", "dora", "full")),
    "num_layers": (16, _ALL_OR_COUNT),
    "lora_parameters": ({}, _ANY),
    "optimizer": ("adam", TEXT),
    "optimizer_config": ({}, _ANY),
    "learning_rate": (1e-5, POSITIVE_AMOUNT),
    "lr_schedule": ({}, _ANY),
    "batch_size": (4, POSITIVE_COUNT),
    "iters": (1000, POSITIVE_COUNT),
    "grad_accumulation_steps": (1, POSITIVE_COUNT),
    "max_seq_length": (2048, _LENGTH),
    "mask_prompt": (False, SWITCH),
    "grad_checkpoint": (False, SWITCH),
    "val_batches": (25, _ALL_OR_COUNT),
    "steps_per_eval": (200, POSITIVE_COUNT),
    "save_every": (100, POSITIVE_COUNT),
    "adapter_path": ("adapters", TEXT),
    "resume_adapter_file": (None, TEXT),
    "report_to": ("", Kind("names with commas", str)),
    "project_name": (None, TEXT),
    "hf_dataset": ([], _ANY),
    **{key: (column, TEXT) for key, column in _FEATURES.items()},
    "test": (False, SWITCH),
    "test_batches": (500, _ALL_OR_COUNT),
    "steps_per_report": (10, POSITIVE_COUNT),
    "clear_cache_threshold": (0, _ANY),
    "trust_remote_code": (False, SWITCH),
    "config": (None, _ANY),  # in the adapter_config.json that mlx-lm writes
}
# What our flag takes the place of, beside its own setting.
_FOLLOWERS = {
    "schedule": ("decay_steps", "decay_factor", "final_lr_ratio"),
    "warmup_steps": ("warmup_start",),
}
_FORMER = {"lora_layers": "num_layers", "use_dora": "fine_tune_type: lora or dora"}


def own_keys(written: Mapping[Any, Any]) -> list[str]:
    """Those that only mlx-lm has."""
    theirs = (KEYS.keys() | _FORMER.keys()) - spellings("train").keys()
    return [key for key in map(normal, written) if key in theirs]


def checked(written: Mapping[Any, Any]) -> Values:
    """The keys that have a value, each read as its kind."""
    values = {}
    for key, value in written.items():
        if (name := normal(key)) in _FORMER:
            raise ValueError(f"{key} is from an older mlx-lm; write {_FORMER[name]}")
        if name not in KEYS:
            raise ValueError(unknown_key("train", key, KEYS))
        if name in values:
            raise ValueError(f"it gives {name} twice; keep one")
        default, kind = KEYS[name]
        if value is not None:
            values[name] = value if kind is _ANY else as_kind(key, value, Setting(default, kind))
    return values


def translated(written: Values, given: Values) -> tuple[Values, list[str]]:
    """Our settings for mlx-lm's, and what cannot be honoured. Ours in `given` will win."""
    its = {key: default for key, (default, _) in KEYS.items()} | written
    if not its["train"]:
        raise ValueError("train is false, so mlx-lm would not train; to test, use pymlxc eval")
    lost = [f"{key} ({why})" for key, why in WITHOUT_EFFECT.items() if its[key] != KEYS[key][0]]
    trackers = tracker_names(its["report_to"])
    if "swanlab" in trackers:
        lost.append("swanlab in report_to (the trackers are wandb and tensorboard)")
    accumulated = given.get("gradient_accumulation_steps", its["grad_accumulation_steps"])
    if its["iters"] < accumulated and not given.keys() & {"max_steps", "epochs"}:
        raise ValueError(f"iters is {its['iters']}, but one update takes {accumulated} batches")
    values = {
        "model": its["model"],
        "adapter": its["resume_adapter_file"],
        "checkpoint_dir": its["adapter_path"],
        "seed": its["seed"],
        "batch_size": its["batch_size"],
        "gradient_accumulation_steps": accumulated,
        "gradient_checkpointing": its["grad_checkpoint"],
        # mlx-lm counts batches, and never applies those after the last whole update.
        "max_steps": its["iters"] // accumulated,
        "checkpoint_every": max(its["save_every"] // accumulated, 1),
        "max_seq_len": its["max_seq_length"] - 1,  # ours leaves out the last token, a target only
        "train_on": "last_reply" if its["mask_prompt"] else "all",
        "as_chat": True,
        "max_grad_norm": 0.0,
        "report_to": [name for name in trackers if name != "swanlab"],
        "project_name": its["project_name"],
        **optimizer_values(its["optimizer"], its["optimizer_config"]),
        **schedule_values(its["lr_schedule"], its["learning_rate"]),
        **({"data": given["data"], "columns": _columns(its)} if "data" in given else _data(its)),
    }
    if "learning_rate" in written and written["learning_rate"] != values["learning_rate"]:
        lost.append("learning_rate (lr_schedule sets the rate, as in mlx-lm)")
    for flag, followers in _FOLLOWERS.items():
        values |= dict.fromkeys(followers) if flag in given else {}
    values |= _validation(its, values | given, accumulated)
    if "adapter" in given and "model" not in written:
        del values["model"]
    if not (values | given)["adapter"]:
        values |= _shape(its, values | given, lost)
    elif shape := written.keys() & {"lora_parameters", "num_layers", "fine_tune_type"}:
        lost.append(f"{', '.join(sorted(shape))} (an adapter that is trained on keeps its shape)")
    return {name: value for name, value in values.items() if value is not None}, lost


def _shape(its: Values, run: Values, lost: list[str]) -> Values:
    method, layers = run.get("method", its["fine_tune_type"]), max(its["num_layers"], 0)
    if method == "full":  # in mlx-lm, never the embedding table, the last norm or the head
        layers = layers or load_config(resolve_model(run["model"])).num_layers
        return {"method": method, "layers": layers}
    lora = Table(
        "lora_parameters", its["lora_parameters"], "rank", "scale", "dropout", "keys", "alpha"
    )
    if "alpha" in lora.values:
        if "scale" not in lora.values:
            raise ValueError(
                "lora_parameters has alpha, but mlx-lm reads scale, which is alpha / rank"
            )
        lost.append("alpha in lora_parameters (scale counts, as in mlx-lm)")
    rank = run.get("rank", lora.get("rank", 8, POSITIVE_COUNT))
    return {
        "method": method,
        "layers": layers,
        "rank": rank,
        "alpha": lora.get("scale", 20.0, POSITIVE_AMOUNT)
        * rank ** (0.5 if run.get("rslora") else 1),
        "dropout": lora.get("dropout", 0.0, BELOW_ONE),
        "target_keys": lora.get("keys", None, NAMES) or _every_layer(run["model"]),
        "lora_init": "uniform",
    }


def _every_layer(model: str) -> list[str]:
    config = load_config(resolve_model(model))
    form = config.family.experts
    return [ALL_LINEAR, form.module, form.router] if config.experts else [ALL_LINEAR]


def _validation(its: Values, run: Values, accumulated: int) -> Values:
    if (source := validation_source(run["data"], run.get("valid"))) is None:
        return {}
    rows = 0 if isinstance(source, float) else max(its["val_batches"], 0) * run["batch_size"]
    return {"eval_every": max(its["steps_per_eval"] // accumulated, 1), "valid_samples": rows}


def _data(its: Values) -> Values:
    if not (listed := its["hf_dataset"]):
        return {"data": [its["data"]], "columns": _columns(its)}
    names = ("path", "config", "train_split", "valid_split", "test_split", *_FEATURES)
    tables = [
        Table("hf_dataset", each, *names) for each in (listed if type(listed) is list else [listed])
    ]
    columns = [_columns({key: t.get(key, None, TEXT) for key in _FEATURES}) for t in tables]
    if any(each != columns[0] for each in columns):
        raise ValueError("the data sets of hf_dataset must name their columns alike")
    return {
        "data": [_split(table, "train_split", "train[:80%]") for table in tables],
        "valid": [_split(table, "valid_split", "train[-10%:]") for table in tables],
        "columns": columns[0],
    }


def _split(table: Table, key: str, default: str) -> str:
    subset = Table("hf_dataset's config", table.values.get("config", {}), "name", "revision")
    if not (path := table.get("path", None, TEXT)):
        raise ValueError("hf_dataset needs a path")
    if not is_hub_name(path):
        raise ValueError(
            f"hf_dataset's path is {path}; name a data set of the Hub as owner/name, or give "
            "files of your own with --data"
        )
    revision, name = (subset.get(each, None, TEXT) for each in ("revision", "name"))
    split = table.get(key, default, TEXT)
    place = ":".join(filter(None, [f"{path}@{revision}" if revision else path, name, split]))
    if not is_hub_name(place):
        raise ValueError(
            f"hf_dataset's {key} is {split}; it must be one split or a slice of one, such as "
            "train[:1000] or train[-10%:]"
        )
    return place


def _columns(features: Mapping[str, Any]) -> dict[str, str]:
    """The renamed columns of the first form that has any, in mlx-lm's order."""
    named = {
        ours: features[key] for key, ours in _FEATURES.items() if features[key] not in (None, ours)
    }
    forms = (("prompt", "completion"), ("messages",), ("text",))
    return next(filter(None, ({k: named[k] for k in form if k in named} for form in forms)), {})


def summary(sign: str, run: Values) -> str:
    """Tells the user that mlx-lm's meanings hold, and those in which they differ most from ours."""
    facts = [f"{key} {run[key]}" for key in ("model", "checkpoint_dir") if key in run]
    if "alpha" in run:
        facts += [
            f"rank {run['rank']}",
            f"alpha {run['alpha']:g}",
            f"targets {','.join(run['target_keys'])}",
        ]
    facts += [f"last {run['layers']} layers"] if run.get("layers") else []
    facts += [f"rate {run['learning_rate']:g}", f"loss on {run['train_on'].replace('_', ' ')}"]
    text = ", ".join(facts).replace("checkpoint_dir", "out").replace("on all", "on prompts too")
    return f"{sign} is mlx-lm's, so its meanings and defaults hold: {text}"
