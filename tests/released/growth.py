"""Compares two descriptions of the surface, and lists what would break a program."""

import ast

# What each kind may also become.
WIDER = {"readonly": "attribute", "method": "function"}


def breaks(old, new):
    """One line for each thing that `old` offers and `new` does not."""
    found = []
    for section, entries in old.items():
        now = new.get(section, {})
        for name, entry in entries.items():
            for member, was in entry.items():
                text = now.get(name, {}).get(member)
                if text != was and (why := _why(name, was, text)):
                    found.append(f"{section}: {name}{'.' * bool(member)}{member}: {why}")
                if name not in now:
                    break
        for name in now.keys() - entries.keys() if section.startswith("$") else ():
            if _facts(now[name][""]).get("required"):
                found.append(f"{section}: {name}: is new and required")
    return found


def _why(name, was, now):
    if now is None:
        return "is gone"
    kind, new_kind = was.partition("(")[0], now.partition("(")[0]
    if new_kind not in (kind, WIDER.get(kind)):
        return f"was {kind}, is {new_kind}"
    if kind in ("function", "method", "class", "record"):
        return "; ".join(_signature_breaks(_parameters(was), _parameters(now)))
    if kind == "flag":
        return "; ".join(_flag_breaks(name, _facts(was), _facts(now)))
    if kind == "bases" and set(was[6:-1].split(", ")) <= set(now[6:-1].split(", ")):
        return ""
    return "" if kind == "readonly" else f"was {was}, is {now}"


def _parameters(description):
    return ast.parse(f"def _({description.partition('(')[2]}: ...").body[0].args


def _defaults(args):
    """Each parameter's default by name, the positional ones first. It is None if required."""
    positional = [*args.posonlyargs, *args.args]
    values = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    pairs = zip([*positional, *args.kwonlyargs], values, strict=True)
    return {each.arg: value and ast.unparse(value) for each, value in pairs}


def _signature_breaks(old, new):
    before, after = _defaults(old), _defaults(new)
    old_order, new_order = ([p.arg for p in (*a.posonlyargs, *a.args)] for a in (old, new))
    named = {p.arg for p in (*new.args, *new.kwonlyargs)}
    unmatched = dict(after)
    for place, (name, default) in enumerate(before.items()):
        now = name
        if place < len(old.posonlyargs) and place < len(new_order):
            now = new_order[place]
        elif name not in named:
            yield f"{name} is gone"
            continue
        elif place < len(old_order) and new_order[place : place + 1] != [name]:
            yield f"{name} has moved"
        unmatched.pop(now, None)
        if default not in (None, after[now]):
            yield f"{name} defaulted to {default}, now {after[now] or 'to nothing'}"
    yield from (f"{name} is new and required" for name in unmatched if after[name] is None)
    if old.vararg and (not new.vararg or len(new_order) != len(old_order)):
        yield f"*{old.vararg.arg} is gone or has moved"
    if old.kwarg and not new.kwarg:
        yield f"**{old.kwarg.arg} is gone"


def _facts(description):
    call = ast.parse(description, mode="eval").body
    return {each.arg: ast.literal_eval(each.value) for each in call.keywords}


def _flag_breaks(name, old, new):
    def within(small, large, name, split=list):
        return set(split(small.get(name, ""))) <= set(split(large.get(name, "")))

    holds = {
        "takes": new["takes"] == old["takes"],
        "required": old.get("required") or not new.get("required"),
        "one_required": old.get("one_required") or not new.get("one_required"),
        "excludes": within(new, old, "excludes"),
        # Given twice, these kept only their last value, which was a wrong result.
        "repeats": new.get("repeats") == old.get("repeats") or name in ("--data", "--valid"),
        "default": old.get("required")
        or new.get("default") in (old.get("default"), old.get("implied", old.get("default"))),
        "choices": "choices" not in new or ("choices" in old and within(old, new, "choices")),
        "refuses": "choices" in old or within(new, old, "refuses", str.split),
    }
    return [f"{k} was {old.get(k)!r}, is {new.get(k)!r}" for k, kept in holds.items() if not kept]
