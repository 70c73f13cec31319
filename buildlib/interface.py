"""Reads vendor/mlxc/interface.txt, the one declaration of every native function."""

import re
from dataclasses import dataclass
from pathlib import Path

# The C spelling of each type that is not a handle. "{}" stands for the parameter's name.
PLAIN_TYPES = {
    **{name: name + " {}" for name in ("void", "bool", "int", "float", "double", "size_t")},
    "str": "const char* {}",
    "mutable_str": "char* {}",
    "data": "const void* {}",
    "pointer": "void* {}",
    "int_pointer": "const int* {}",
    "byte_pointer": "const uint8_t* {}",
    "dtype": "mlx_dtype {}",
    "device_type": "mlx_device_type {}",
    "fft_norm": "mlx_fft_norm {}",
    "optional_int": "mlx_optional_int {}",
    "optional_float": "mlx_optional_float {}",
    "optional_dtype": "mlx_optional_dtype {}",
    "cpu_stream": "mlx_stream {}",
    "ints": "const int* {0}, size_t {0}_num",
    "shape": "const int* {0}, size_t {0}_num",
    "small_shape": "const int* {0}, int {0}_num",
    "strides": "const int64_t* {0}, size_t {0}_num",
    "error_handler": "mlx_error_handler_func {}",
    "destructor": "void (*{})(void*)",
    "callback": "int (*{})(mlx_vector_array*, mlx_vector_array, void*)",
    "kwargs_callback": (
        "int (*{})(mlx_vector_array*, mlx_vector_array, mlx_map_string_to_array, void*)"
    ),
    "custom_callback": (
        "int (*{})(mlx_vector_array*, mlx_vector_array, mlx_vector_array, mlx_vector_array, void*)"
    ),
}
SEQUENCE_TYPES = {
    "ints": "std::vector<int>",
    "shape": "Shape",
    "small_shape": "Shape",
    "strides": "Strides",
}

_HANDLE = re.compile(r"(void )?handle (\w+) = (.+)")
_FUNCTION = re.compile(r"((?:\w+ )*)(\w+)\((.*?)\)(?: -> (\w+))?(?: = (.+))?")
_PARAMETER = re.compile(r"(\w+)([*?]?) (\w+)")


@dataclass(frozen=True)
class Handle:
    name: str
    cpp_type: str
    free_returns: str


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    is_result: bool = False
    is_nullable: bool = False

    @property
    def is_handle(self) -> bool:
        return self.type not in PLAIN_TYPES

    def declaration(self, prefix: str = "") -> str:
        """The parameter as mlx-c declares it."""
        template = PLAIN_TYPES.get(self.type, f"mlx_{self.type} {{}}")
        return template.format("*" * self.is_result + prefix + self.name)


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Parameter, ...]
    returns: str | None  # None: a status
    body: str
    flags: frozenset[str]

    def declaration(self, prefix: str = "") -> str:
        """The function as mlx-c declares it, with `prefix` before each parameter's name."""
        parameters = ", ".join(p.declaration(prefix) for p in self.parameters) or "void"
        return f"{Parameter(self.returns or 'int', self.name).declaration()}({parameters})"


@dataclass(frozen=True)
class Interface:
    handles: list[Handle]
    functions: list[Function]


def read_interface(*paths: Path) -> Interface:
    """Parse and join tables. The head of vendor/mlxc/interface.txt describes the format."""
    interface = Interface([], [])
    for path in paths:
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if not line or line.startswith("#"):
                continue
            if match := _HANDLE.fullmatch(line):
                interface.handles.append(Handle(match[2], match[3], "void" if match[1] else "int"))
            elif match := _FUNCTION.fullmatch(line):
                interface.functions.append(_function(match))
            else:
                raise ValueError(f"{path}:{number}: neither a handle nor a function")
    return interface


def _function(match: re.Match[str]) -> Function:
    flags, name, declared, returns, body = match.groups()
    parameters = tuple(
        Parameter(kind, parameter, mark == "*", mark == "?")
        for kind, mark, parameter in _PARAMETER.findall(declared)
    )
    body = body or name.removeprefix("mlx_")
    if re.fullmatch(r"[\w:]+", body) and body not in {p.name for p in parameters}:
        body = f"{body}({', '.join(p.name for p in parameters if not p.is_result)})"
    return Function(name, parameters, returns, body, frozenset(flags.split()))
