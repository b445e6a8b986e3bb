"""Writes the Rust and Fortran declarations of the C API from its headers, which are their one source.

python3 scripts/declarations.py          rewrites the generated files and sections
python3 scripts/declarations.py --check  fails if one of them is out of date

It needs a C preprocessor, rustfmt, and pycparser from PyPI.
"""

import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pycparser
from pycparser import c_ast

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "scripts/declarations.py writes this from the C headers."

# The names that the headers take from elsewhere: their type in Rust, and in Fortran.
HANDLE = ("*mut c_void", "type(c_ptr)")
FOREIGN_TYPES = {
    "int": ("i32", "integer(c_int)"),
    "double": ("f64", "real(c_double)"),
    "size_t": ("usize", "integer(c_size_t)"),
    "cl_int": ("i32", "integer(c_int)"),
    "cl_uint": ("u32", "integer(c_int)"),
    "cl_bool": ("u32", "integer(c_int)"),
    "cl_long": ("i64", "integer(c_int64_t)"),
    "cl_ulong": ("u64", "integer(c_int64_t)"),
    "cl_context": HANDLE,
    "cl_command_queue": HANDLE,
    "cl_mem": HANDLE,
    "cl_event": HANDLE,
    "MPI_Fint": ("i32", "integer(c_int)"),
    "MPI_Comm": HANDLE,
}

# C gives every constant the type `int`. The first pattern that fits a name gives the type of its use.
CONSTANT_TYPES = {
    "PINNED_BUDGET|TIMEOUT_MS|ROUTE.*|COPY_THREADS|PEER_ROUTES|COMPRESS.*": "cl_ulong",
    "CANCELLED": "cl_int",
    ".*": "cl_uint",
}

# The pointers that may be NULL. Fortran makes these arguments optional.
NULLABLE = {
    "clferry_create_with": {"options"},
    "clferry_enqueue_copy": {"wait_list", "event"},
    "clferry_grid_block": {"origin", "size"},
    "clferry_comm_block": {"origin", "size"},
    "clferry_exchange_report": {"route", "bytes", "seconds"},
    "clferry_feed_next": {"size"},
    "clferry_recv": {"status"},
    "clferry_sendrecv": {"status"},
    "clferry_request_wait": {"status"},
    "clferry_request_test": {"status"},
    "clferry_request_wait_all": {"statuses"},
    "clferry_request_wait_any": {"status"},
    "clferry_probe": {"status", "size"},
    "clferry_iprobe": {"status", "size"},
    "clferry_exchange_add_blocks": {"period"},
    "clferry_exchange_add_rank_blocks": {"period"},
}


# Fortran's module wraps these, and each call that returns a text: they give a text in an argument, or
# take a handle by value that may be NULL.
WRAPPED = {
    "clferry_alloc",
    "clferry_copy_cuda",
    "clferry_copy_from_cuda",
    "clferry_copy_to_cuda",
    "clferry_exchange_report",
    "clferry_feed_create",
}

# The codes of OpenCL's that clferry itself returns. A driver's error keeps its own code.
CODES = {
    "CL_SUCCESS": 0,
    "CL_DEVICE_NOT_FOUND": -1,
    "CL_MEM_OBJECT_ALLOCATION_FAILURE": -4,
    "CL_OUT_OF_RESOURCES": -5,
    "CL_OUT_OF_HOST_MEMORY": -6,
    "CL_MEM_COPY_OVERLAP": -8,
    "CL_IMAGE_FORMAT_MISMATCH": -9,
    "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST": -14,
    "CL_INVALID_VALUE": -30,
    "CL_INVALID_DEVICE": -33,
    "CL_INVALID_CONTEXT": -34,
    "CL_INVALID_COMMAND_QUEUE": -36,
    "CL_INVALID_MEM_OBJECT": -38,
    "CL_INVALID_EVENT_WAIT_LIST": -57,
    "CL_INVALID_OPERATION": -59,
    "CL_INVALID_BUFFER_SIZE": -61,
}


@dataclass
class Variable:
    """A parameter, a field or a result. An array's `length` is "" if the header gives none."""

    name: str
    base: str
    is_const: bool
    pointers: int
    length: str | None


@dataclass
class Function:
    name: str
    result: Variable
    parameters: list[Variable]

    def takes(self, *bases: str) -> bool:
        return any(parameter.base in bases for parameter in self.parameters)


@dataclass
class Header:
    # Each constant's C type and value.
    constants: dict[str, tuple[str, int]]
    structs: dict[str, list[Variable]]
    functions: list[Function]


def variable(name: str, node: c_ast.Node) -> Variable:
    pointers, length = 0, None
    if isinstance(node, c_ast.ArrayDecl):
        length, node = node.dim.value if node.dim else "", node.type
    while isinstance(node, c_ast.PtrDecl):
        pointers, node = pointers + 1, node.type
    assert isinstance(node, c_ast.TypeDecl)
    return Variable(name, node.type.names[0], "const" in node.quals, pointers, length)


def read_header(name: str, known_types: list[str]) -> Header:
    """`known_types` are the names that an earlier header declares. This header's are appended."""
    source = re.sub(r"(?m)^#include.*", "", (ROOT / "include" / name).read_text())
    code = run(["cc", "-E", "-P", "-xc", "-"], source)
    stand_ins = "".join(f"typedef int {known};" for known in known_types)
    nodes = pycparser.CParser().parse(stand_ins + code).ext[len(known_types) :]
    header = Header({}, {}, [])
    for node in nodes:
        if isinstance(node, c_ast.Typedef):
            known_types.append(node.name)
            if fields := getattr(node.type.type, "decls", None):
                header.structs[node.name] = [variable(field.name, field.type) for field in fields]
        else:
            named = [parameter for parameter in node.type.args.params if parameter.name]
            parameters = [variable(parameter.name, parameter.type) for parameter in named]
            header.functions.append(Function(node.name, variable("", node.type.type), parameters))
    definition = r"(?m)^#define CLFERRY_(\w+) \(?(\(cl_mem\))?(-?\d+)\)?$"
    for constant, is_mem, value in re.findall(definition, source):
        pattern = next(pattern for pattern in CONSTANT_TYPES if re.fullmatch(pattern, constant))
        c_type = "cl_mem" if is_mem else CONSTANT_TYPES[pattern]
        header.constants[f"CLFERRY_{constant}"] = (c_type, int(value))
    return header


def run(command: list[str], text: str) -> str:
    done = subprocess.run(
        command, input=text, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout


def rust_type(of: Variable) -> str:
    """An array counts as a pointer, as it does among parameters."""
    if (of.base, of.pointers) == ("void", 0):
        return "()"
    names = {"void": "c_void", "char": "c_char", "int": "i32", "double": "f64", "size_t": "usize"}
    text = names.get(of.base, of.base)
    for level in range(of.pointers + (of.length is not None)):
        text = f"*const {text}" if of.is_const and level == 0 else f"*mut {text}"
    return text


def rust_field(field: Variable) -> str:
    element = rust_type(Variable(field.name, field.base, field.is_const, field.pointers, None))
    return f"pub {field.name}: {f'[{element}; {field.length}]' if field.length else element},"


def rust_types(headers: list[Header]) -> str:
    lines = [f"//! The types and constants of the C API.\n//!\n//! {NOTICE}"]
    lines += ["#![allow(non_camel_case_types)]\n\nuse std::ffi::c_void;\n"]
    lines += [
        f"pub type {name} = {rust};"
        for name, (rust, _) in FOREIGN_TYPES.items()
        if name.startswith("cl_")
    ]
    for header in headers:
        lines.append("")
        for name, (c_type, value) in header.constants.items():
            # Rust compares a handle with these by its address.
            lines.append(f"pub const {name}: {c_type.replace('cl_mem', 'usize')} = {value};")
        for name, fields in header.structs.items():
            lines.append(f"\n#[derive(Clone, Copy)]\n#[repr(C)]\npub struct {name} {{")
            lines += [*map(rust_field, fields), "}"]
    return run(["rustfmt", "--edition", "2024"], "\n".join(lines))


def rust_prototypes(header: Header) -> str:
    lines = [f"//! Compiles only if each function has its header's prototype.\n//!\n//! {NOTICE}"]
    lines += ["\nuse super::*;\n"]
    for function in header.functions:
        # Those that name MPI's own types are written in C, in libclferry_mpi.
        if not function.takes("MPI_Comm", "MPI_Fint"):
            parameters = ", ".join(map(rust_type, function.parameters))
            result = f" -> {rust_type(function.result)}".removesuffix(" -> ()")
            lines.append(f'const _: unsafe extern "C" fn({parameters}){result} = {function.name};')
    return run(["rustfmt", "--edition", "2024"], "\n".join(lines))


def fortran_type(of: Variable, structs: set[str]) -> tuple[str, int]:
    """The type, and how many of the variable's pointers remain for passing it by reference."""
    # A single `cl_ulong` is a CUDA address, which a Fortran program has as a pointer.
    if (of.base, of.length) == ("cl_ulong", None):
        return "type(c_ptr)", of.pointers
    if of.base in FOREIGN_TYPES:
        return FOREIGN_TYPES[of.base][1], of.pointers
    if of.base in structs:
        return f"type({of.base})", of.pointers
    # What remains is a pointer to something that Fortran does not look into, or to a function.
    return ("type(c_ptr)", of.pointers - 1) if of.pointers else ("type(c_funptr)", 0)


def fortran_shape(of: Variable) -> str:
    return "" if of.length is None else f"({of.length or '*'})"


def fortran_interface(function: Function, structs: set[str]) -> list[str]:
    is_subroutine = rust_type(function.result) == "()"
    kind = "subroutine" if is_subroutine else "function"
    result = "" if is_subroutine else fortran_type(function.result, structs)[0] + " "
    name, binding = function.name, "bind(c)"
    if function.result.base == "char" or name in WRAPPED:
        name, binding = f"{name}_c", f"bind(c, name='{name}')"
    names = ", ".join(parameter.name for parameter in function.parameters)
    heading = textwrap.wrap(f"{result}{kind} {name}({names}) {binding}", 96)
    declared: dict[str, list[str]] = {}
    for parameter in function.parameters:
        type_name, pointers = fortran_type(parameter, structs)
        passing = "value"
        if pointers or parameter.length is not None:
            is_input = parameter.is_const and parameter.base != "char"
            passing = "intent(in)" if is_input else "intent(out)"
            # An array of assumed size cannot be intent(out) if its type has default values.
            passing = "intent(inout)" if parameter.name in ("requests", "statuses") else passing
        if parameter.name in NULLABLE.get(function.name, ()):
            passing += ", optional"
        alike = declared.setdefault(f"{type_name}, {passing}", [])
        alike.append(parameter.name + fortran_shape(parameter))
    body = [f"  {attributes} :: {', '.join(alike)}" for attributes, alike in declared.items()]
    return [*" &\n    ".join(heading).split("\n"), "  import", *body, f"end {kind}"]


def fortran_declarations(header: Header, structs: set[str]) -> str:
    lines = [
        f"{FOREIGN_TYPES[c_type][1]}, parameter :: {name} = {value}"
        for name, (c_type, value) in header.constants.items()
        if c_type != "cl_mem"
    ]
    for name, fields in header.structs.items():
        lines += ["", f"type, bind(c) :: {name}"]
        for field in fields:
            type_name = fortran_type(field, structs)[0]
            default = " = c_null_ptr" if type_name == "type(c_ptr)" else " = 0"
            default = "" if field.base in structs else default
            lines.append(f"  {type_name} :: {field.name}{fortran_shape(field)}{default}")
        lines.append("end type")
    lines += ["", "interface"]
    # Fortran has its own handles for communicators, and a call that takes those.
    for function in (function for function in header.functions if not function.takes("MPI_Comm")):
        lines += [f"  {line}" for line in fortran_interface(function, structs)] + [""]
    lines[-1] = "end interface"
    return textwrap.indent("\n".join(lines).strip(), "  ")


def with_section(path: str, section: str) -> str:
    """The file's text, with a new generated section."""
    start, end = f"  ! {NOTICE}\n", "\n  ! The generated part ends here.\n"
    before, _, rest = (ROOT / path).read_text().partition(start)
    return before + start + section + end + rest.partition(end)[2]


def main(arguments: list[str]) -> None:
    if arguments not in ([], ["--check"]):
        sys.exit(__doc__)
    known_types = [name for name in FOREIGN_TYPES if name not in ("int", "double")]
    local, mpi = (read_header(name, known_types) for name in ("clferry.h", "clferry_mpi.h"))
    structs = {*local.structs, *mpi.structs}
    texts = {
        "src/untyped/header.rs": rust_types([local, mpi]),
        "src/ffi/prototypes.rs": rust_prototypes(local),
        "src/ffi/mpi/prototypes.rs": rust_prototypes(mpi),
    }
    local.constants = {name: ("cl_int", value) for name, value in CODES.items()} | local.constants
    for path, header in ("include/clferry.f90", local), ("include/clferry_mpi.f90", mpi):
        texts[path] = with_section(path, fortran_declarations(header, structs))
    stale = [path for path, text in texts.items() if (ROOT / path).read_text() != text]
    if arguments and stale:
        sys.exit(f"Run scripts/declarations.py. These are out of date: {', '.join(stale)}")
    for path in stale:
        (ROOT / path).write_text(texts[path])


if __name__ == "__main__":
    main(sys.argv[1:])
