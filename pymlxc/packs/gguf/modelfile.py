"""Ollama's Modelfile for an exported model: its chat format as a Go template, and its stops."""

import os
import warnings
from itertools import count
from pathlib import Path

from pymlxc.common.checks import check_type
from pymlxc.packs.gguf.chat_frame import SYSTEM, WHITE_SPACE, ChatFrames, Frame, chat_frames
from pymlxc.packs.tokenizer import Tokenizer

MODELFILE = "Modelfile"

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r", '"': "\\x22"}
# Go's templates can neither trim nor subtract, but `len (slice . 1)` is the last byte's place.
_TRIM = """\
{{- define "trim" }}{{ if . }}{{ $end := len (slice . 1) }}
  {{- if eq (slice . 0 1) SPACES }}{{ template "trim" slice . 1 }}
  {{- else if eq (slice . $end) SPACES }}{{ template "trim" slice . 0 $end }}
  {{- else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""
_IS_LAST = "eq (len (slice $.Messages $index)) 1"


def modelfile_for(weight_file: str, tokenizer: Tokenizer, system: str, notes: list[str]) -> str:
    """The text of a Modelfile beside `weight_file`. What it cannot say is added to `notes`."""
    check_type("system", system, str)
    tokenizer.encode(system)  # refuses text that is not Unicode
    frames = _frames(tokenizer, notes) if tokenizer.has_chat_template else None
    if system and not (frames and frames.with_system):
        raise ValueError("the Modelfile has no place for a system prompt in this chat format")
    lines, stated = [f"FROM ./{weight_file}"], _quoted(system)
    if frames:
        lines.append(f'TEMPLATE """{_template(frames, "" if stated else system)}"""')
    elif tokenizer.has_chat_template:
        lines.append("# No TEMPLATE: this model's chat format could not be written as one.")
    else:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    if system and stated:
        lines.append(f"SYSTEM {stated}")
    elif system:
        notes.append("Ollama's SYSTEM cannot hold the system prompt, so it is in the TEMPLATE")
    for word in (tokenizer.decode([index], False) for index in tokenizer.stop_ids()):
        if word.strip() and (quoted := _quoted(word)):
            lines.append(f"PARAMETER stop {quoted}")
        elif word:
            notes.append(f"the Modelfile cannot name {word!r} as a stop word")
    # Ollama's default has been 1.1, which punishes an answer for quoting its question.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])


def write_modelfile(staging: Path, target: Path, text: str, notes: list[str]) -> str:
    """Write it under the first name that `target` holds nothing else under, and return that."""
    data = text.encode()
    for name in (f"{MODELFILE}.{number}" if number else MODELFILE for number in count()):
        path = target / name
        if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == data):
            break
    if name != MODELFILE:
        notes.append(f"{target / MODELFILE} is left as it was; this export's is {name}")
    (staging / name).write_bytes(data)
    return name


def _frames(tokenizer: Tokenizer, notes: list[str]) -> ChatFrames | None:
    bos = tokenizer.id_token(tokenizer.bos()) if tokenizer.adds_bos else ""
    try:
        # Ollama adds the BOS that the GGUF file asks for.
        frames = chat_frames(lambda chat: tokenizer.render_prompt(chat).removeprefix(bos))
    except ValueError as error:
        warnings.warn(
            f"the Modelfile has no TEMPLATE, since the chat template cannot be written as one: "
            f"{error}. Ollama 0.30 and later use the GGUF file's template, as llama.cpp does; "
            "earlier ones would send the model other prompts than it was trained on",
            stacklevel=4,
        )
        return None
    source = tokenizer.template_named().text
    question = tokenizer.render_prompt([{"role": "user", "content": "Hello"}])
    remarks = {
        "covers text messages, and not the chat template's tools": "tools" in source,
        "has today's date where the chat template may write the date": "strftime_now" in source,
        "differs from the chat template in the space around a message": not frames.is_exact,
        f"will follow a {bos}, which training did not put there": not question.startswith(bos),
    }
    notes += [f"the Modelfile's TEMPLATE {text}" for text, holds in remarks.items() if holds]
    return frames


def _template(frames: ChatFrames, default_system: str) -> str:
    """All text is in string constants, so none of it can be taken for the template's own."""
    system = f"or .System {_constant(default_system)}" if default_system else ".System"
    lines = [f"{{{{- $system := {system} }}}}", '{{- $before := "" }}']
    if frames.trimmed:
        lines.insert(0, _TRIM.replace("SPACES", " ".join(map(_constant, WHITE_SPACE))))

    def text_of(role: str, value: str = ".Content") -> str:
        return _action(f'template "trim" {value}' if role in frames.trimmed else value)

    def piece(name: str) -> str:
        plain, other = (getattr(frame, name) for frame in (frames.plain, _with_system(frames)))
        parts = [_action(_constant(part)) if part else "" for part in other.split(SYSTEM)]
        written = text_of("system", "$system").join(parts)
        return _either("$system", written, _action(_constant(plain)) if plain else "")

    opening = _either(_IS_LAST, piece("only"), piece("first"))
    following = _either(_IS_LAST, piece("last"), piece("later"))
    # Ollama gathers system messages, which can leave two of a role side by side.
    gap = _action(_constant("\n\n"))
    lines += [
        "{{- range $index, $_ := .Messages }}",
        '  {{- if eq .Role "assistant" }}',
        f"    {{{{- if not $before }}}}{piece('first')}{{{{ end }}}}",
        f'    {{{{- if eq $before "assistant" }}}}{gap}{{{{ else }}}}{piece("reply")}{{{{ end }}}}',
        f'    {{{{- $before = "assistant" }}}}{text_of("assistant")}',
        '  {{- else if ne .Role "system" }}',
        f"    {{{{- if not $before }}}}{opening}",
        f'    {{{{- else if eq $before "assistant" }}}}{following}',
        f"    {{{{- else }}}}{gap}{{{{ end }}}}",
        f'    {{{{- $before = "user" }}}}{text_of("user")}',
        "  {{- end }}",
        "{{- end }}",
        f'{{{{- if eq $before "user" }}}}{piece("cue")}{{{{ end }}}}',
    ]
    return "\n".join(lines)


def _with_system(frames: ChatFrames) -> Frame:
    """Where the format has no place for a system prompt, it leads the first message."""
    plain, lead = frames.plain, f"{SYSTEM}\n\n"
    led = Frame(**vars(plain) | {"only": plain.only + lead, "first": plain.first + lead})
    return frames.with_system or led


def _action(code: str) -> str:
    return "{{ " + code + " }}"


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return _action(f"if {condition}") + then + _action("else") + otherwise + _action("end")


def _constant(text: str) -> str:
    """A Go string in printable ASCII, with no quote inside that could end the TEMPLATE."""

    def escaped(letter: str) -> str:
        if " " <= letter <= "~":
            return letter
        return f"\\u{ord(letter):04x}" if letter <= "\uffff" else f"\\U{ord(letter):08x}"

    return '"' + "".join(_ESCAPES.get(letter) or escaped(letter) for letter in text) + '"'


def _quoted(text: str) -> str | None:
    """A Modelfile's value. Its parser has no escapes, and drops what is not printable."""
    if '"""' in text or not text.replace("\n", "").replace("\t", "").isprintable():
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
