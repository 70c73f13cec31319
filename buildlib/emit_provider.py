"""Writes the bundled provider's C header and its forwarding to MLX's C++ API."""

from interface import SEQUENCE_TYPES, Function, Interface, Parameter

NOTICE = "// Generated from interface.txt by buildlib/. Edits are lost.\n"


def header(interface: Interface) -> str:
    """The provider's mlx/c/mlx.h."""
    lines = [NOTICE, "#pragma once", '#include "mlxc/types.h"']
    lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif"]
    lines.append("#pragma GCC visibility push(default)")
    for handle in interface.handles:
        name = f"mlx_{handle.name}"
        lines.append(f"typedef struct {name}_ {{ void* ctx; }} {name};")
        lines.append(f"{handle.free_returns} {name}_free({name} handle);")
    lines += [function.declaration() + ";" for function in interface.functions]
    lines += ["#pragma GCC visibility pop", "#ifdef __cplusplus", "}", "#endif", ""]
    return "\n".join(lines)


def handle_types(interface: Interface) -> str:
    """Tells handles.h which C++ type each handle holds."""
    template = "template <> struct Held<mlx_{0.name}> {{ using Type = {0.cpp_type}; }};\n"
    return NOTICE + "".join(template.format(handle) for handle in interface.handles)


def forwarding(interface: Interface, includes: list[str]) -> str:
    """The definition of every function that has a one-line body."""
    lines = [NOTICE, *(f'#include "{name}"' for name in includes), "using namespace mlxc;"]
    for handle in interface.handles:
        name, result = f"mlx_{handle.name}", handle.free_returns
        lines.append(f"{result} {name}_free({name} handle) {{ return {result}(release(handle)); }}")
    lines += [_definition(function) for function in interface.functions if function.body != "..."]
    return "\n".join(lines) + "\n"


def _definition(function: Function) -> str:
    inputs = "".join(_converted(p) for p in function.parameters if not p.is_result)
    results = [f"c_{p.name}" for p in function.parameters if p.is_result]
    body = function.body
    # A parameter may shadow the function that it is passed to.
    if body.split("(")[0] == function.name.removeprefix("mlx_"):
        body = f"mlx::core::{body}"
    if function.returns:
        result_type = Parameter(function.returns, "").declaration()
        action = f"returning<{result_type}>([&] {{ {inputs}return {body}; }})"
    else:
        statement = f"put({', '.join(results)}, {body})" if results else body
        action = f"guarded([&] {{ {inputs}{statement}; }})"
    return f"{function.declaration('c_')} {{ return {action}; }}"


def _converted(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.type in SEQUENCE_TYPES:
        return f"{SEQUENCE_TYPES[parameter.type]} {name}(c_{name}, c_{name} + c_{name}_num); "
    return f"auto&& {name} = {'maybe' if parameter.is_nullable else 'get'}(c_{name}); "
