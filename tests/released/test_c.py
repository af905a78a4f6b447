"""Programs built with the release's header, against today's library."""

import os
import re
import subprocess
from pathlib import Path

import pytest

TODAY = Path(__file__).parents[2]
# The size of each struct that may grow, in the release.
FIRST_SIZES = {
    "SfaAscendOptions": 40,
    "SfaCollective": 64,
    "SfaCommCallbacks": 40,
    "SfaTensors": 728,
    "SfaCache": 328,
    "SfaShape": 64,
    "SfaLimits": 48,
    "SfaLayerConfig": 72,
    "SfaUsage": 32,
    "SfaMetadata": 400,
    "SfaBatch": 64,
    "SfaPrefix": 104,
    "SfaTopologySizes": 72,
    "SfaCoordinates": 56,
}


def declarations(root):
    return re.sub(r"//.*|/\*[\s\S]*?\*/", "", (root / "csrc/ascend_sfa.h").read_text())


def structs(root):
    """Each struct's field names."""
    bodies = re.findall(r"typedef struct (\w+) \{(.*?)\}", declarations(root), re.DOTALL)
    name = re.compile(r"(?<=\(\*)\w+|\w+(?=(?:\[\d+\])?$)")
    return {struct: [name.search(field)[0] for field in body.split(";")[:-1]] for struct, body in bodies}


def build(source, root, folder):
    compiler = ["c++", "-std=c++17"] if source.suffix == ".cpp" else ["cc", "-std=c11"]
    libraries = [os.environ["TODAYS_LIBRARY"], "-pthread", "-lm", "-ldl"]
    program = folder / "program"
    subprocess.run([*compiler, f"-I{root}/csrc", source, "-o", program, *libraries], check=True)
    return program


def evaluate(expressions, root, folder):
    """The value of each C expression under the header of `root`."""
    prints = "".join(f'printf("%zu\\n", (size_t)({each}));\n' for each in expressions)
    source = folder / "values.c"
    source.write_text(f'#include <stdio.h>\n#include "ascend_sfa.h"\nint main(void) {{\n{prints}}}\n')
    values = subprocess.check_output(build(source, root, folder)).split()
    return dict(zip(expressions, map(int, values), strict=True))


def test_constants_and_fields_keep_their_values_and_places(release, tmp_path):
    expressions = re.findall(r"\b(SFA_\w+) (?:= )?\d", declarations(release))
    for struct, fields in structs(release).items():
        expressions += [f"offsetof({struct}, {field})" for field in fields]
        expressions += [f"sizeof((({struct} *)0)->{field})" for field in fields]
        if "struct_size" not in fields:
            expressions.append(f"sizeof({struct})")
    assert {"SFA_STATUS_STORE", "SFA_DTYPE_I8", "offsetof(SfaCommCallbacks, wait)"} <= set(expressions)
    assert evaluate(expressions, TODAY, tmp_path) == evaluate(expressions, release, tmp_path)


def test_new_fields_lie_past_the_first_size(release, tmp_path):
    """An older program's trailing padding may hold anything."""
    released = structs(release)
    growing = [struct for struct, fields in released.items() if "struct_size" in fields]
    sizes = evaluate([f"sizeof({struct})" for struct in growing], release, tmp_path)
    assert dict(zip(growing, sizes.values(), strict=True)) == FIRST_SIZES
    for struct, fields in structs(TODAY).items():
        added = [field for field in fields if field not in released.get(struct, fields)]
        if added:
            assert struct in FIRST_SIZES, f"{struct} has no struct_size, and cannot gain {added}"
            offsets = evaluate([f"offsetof({struct}, {field})" for field in added], TODAY, tmp_path)
            assert min(offsets.values()) >= FIRST_SIZES[struct], offsets


def test_every_function_is_exported_with_its_prototype(release, tmp_path):
    functions = re.findall(r"^(\w[\w ]*[ *](sfa_\w+)\([^;]*;)", declarations(release), re.MULTILINE)
    assert len(functions) == len(set(re.findall(r"\bsfa_\w+", declarations(release))))
    # C refuses a second declaration with another type, and the linker a name that is not exported.
    prototypes = "\n".join(prototype for prototype, _ in functions)
    addresses = ", ".join(f"(void (*)(void)){name}" for _, name in functions)
    source = tmp_path / "functions.c"
    uses = f"void (*all[])(void) = {{{addresses}}};"
    source.write_text(f'#include "ascend_sfa.h"\n{prototypes}\n{uses}\nint main(void) {{}}\n')
    subprocess.run(build(source, TODAY, tmp_path), check=True)


@pytest.mark.parametrize(
    ("source", "runs"),
    [("examples/c/step.c", [""]), ("tests/capi/steps.cpp", ["cpu callbacks split int8", "reference stages"])],
)
def test_released_programs_still_match_the_formula(release, tmp_path, source, runs):
    program = build(release / source, release, tmp_path)
    for words in runs:
        subprocess.run([program, *words.split()], check=True, timeout=300)
