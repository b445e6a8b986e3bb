"""Checks that the C headers, the Fortran modules and the shared libraries' symbols agree.

python3 scripts/bindings.py PREFIX

PREFIX is an installation with the feature `mpi`.

gfortran prints the C prototypes of the modules' interfaces. Those and the header are compared by the
names of their parameters and fields, and by what each is to the calling convention.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

KINDS = {
    "32 bits": {"int", "cl_int", "cl_uint", "cl_bool", "MPI_Fint"},
    "nothing": {"void"},
    "double": {"double"},
    **{name: {name} for name in ("clferry_place", "clferry_rect", "clferry_piece")},
}


def describe(declaration: str) -> str:
    """A parameter's or field's name, its length if it is an array, and its kind."""
    name = re.findall(r"\w+(?:\[\d+\])?", declaration)[-1]
    kinds = [kind for kind, types in KINDS.items() if declaration.split()[0] in types]
    return f"{name}: {kinds[0] if kinds and '*' not in declaration else '64 bits'}"


def declarations(code: str) -> dict[str, list[str]]:
    """Describes each function and struct of clferry's in some C code."""
    code = re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)
    code = re.sub(r"int \(\*(\w+)\)\(\)", r"void *\1", code)
    found = {}
    for result, name, parameters in re.findall(
        r"(?m)^([\w ]+[ *])(clferry_\w+) ?\((.*?)\);", code, re.DOTALL
    ):
        # Fortran has its own handles for communicators, and a call that takes those.
        if "MPI_Comm" not in parameters:
            listed = [one for one in parameters.split(",") if one.strip() not in ("", "void")]
            found[name] = [describe(one) for one in [result + " result", *listed]]
    for name, fields in re.findall(r"typedef struct (clferry_\w+) \{(.*?)\}", code, re.DOTALL):
        found[name] = [describe(field) for field in fields.split(";") if field.strip()]
    return found


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def differences(what: str, expected: dict[str, object], found: dict[str, object]) -> list[str]:
    names = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    return [
        f"{name} is {expected.get(name)} in the header, but {found.get(name)} in {what}"
        for name in names
    ]


def main(prefix: str) -> None:
    names = ("clferry", "clferry_mpi")
    header = "".join(Path(f"{prefix}/include/{name}.h").read_text() for name in names)
    modules = [f"{prefix}/include/{name}.f90" for name in names]
    module = "".join(Path(path).read_text() for path in modules)
    with tempfile.TemporaryDirectory() as folder:
        compiler = [os.environ.get("MPIFC", "mpifort"), "-J", folder, "-fsyntax-only"]
        prototypes = [output_of(*compiler, "-fc-prototypes", source) for source in modules]
    in_fortran, in_header = declarations("".join(prototypes)), declarations(header)
    problems = differences("Fortran", {**in_header}, {**in_fortran})
    problems += differences(
        "Fortran",
        dict(re.findall(r"(?m)^#define (CLFERRY_\w+) \(?(-?\d+)\)?$", header)),
        dict(re.findall(r"parameter :: (CLFERRY_\w+) = (-?\d+)", module)),
    )
    list_symbols = ["nm", "--dynamic", "--defined-only", "--format=just-symbols"]
    symbols = output_of(*list_symbols, *(f"{prefix}/lib/lib{name}.so" for name in names)).split()
    # Only libclferry_mpi and the Python package call this one.
    symbols.remove("clferry_comm_create_over")
    functions = re.findall(r"(?m)^[\w ]+[ *](clferry_\w+)\(", header)
    problems += differences(
        "the libraries", dict.fromkeys(functions, "there"), dict.fromkeys(symbols, "there")
    )
    if problems or not functions:
        sys.exit("\n".join(problems) or "the header declares no function")
    print(
        f"The headers, the Fortran modules and the libraries agree on {len(functions)} functions."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
